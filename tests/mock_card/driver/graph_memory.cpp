// What cudaMallocAsync allocates in a capture. That gets an address at once, and memory when its graph is launched.
// The memory is in a pool that all graphs share. The pool grows to the largest need, and only a trim shrinks it.
#include "card.h"

namespace {

struct GraphAllocation {
    uint64_t bytes;
    // Null once the graph is destroyed.
    Graph* graph;
    bool is_freed_by_graph = false;
    bool is_freed_by_caller = false;
    // From a launch that leaves it allocated, until the caller frees it.
    bool is_backed = false;
};

IMMORTAL(graph_allocations, std::map<Address, GraphAllocation>);
int64_t backed_bytes, graph_pool_peak_bytes;

void set_backed(GraphAllocation& allocation, bool is_backed) {
    backed_bytes += (is_backed - allocation.is_backed) * int64_t(allocation.bytes);
    allocation.is_backed = is_backed;
}

void forget(Address address) {
    set_backed(graph_allocations.at(address), false);
    graph_allocations.erase(address);
    drop_range(address);
}

void add_free_node(Graph& capture, Address address, GraphAllocation& allocation) {
    allocation.is_freed_by_graph = true;
    capture.live_bytes -= allocation.bytes;
    capture.reusable.emplace(allocation.bytes, address);
    capture.work.push_back([address, bytes = allocation.bytes] {
        poison(address, bytes);
        return cudaSuccess;
    });
}

}  // namespace

bool is_graph_memory(Address address) { return graph_allocations.count(address); }

Error allocate_in_capture(Graph& capture, Address* address, uint64_t bytes) {
    if (capture.is_invalidated) return cudaErrorStreamCaptureInvalidated;
    bytes = rounded(bytes);
    auto reused = capture.reusable.extract(bytes);
    *address = reused ? reused.mapped() : new_range(bytes);
    graph_allocations[*address] = {bytes, &capture};
    capture.allocations.insert(*address);
    capture.live_bytes += bytes;
    capture.peak_bytes = std::max(capture.peak_bytes, capture.live_bytes);
    return cudaSuccess;
}

Error free_graph_memory(Address address, CUstream stream) {
    GraphAllocation& allocation = graph_allocations.at(address);
    if (allocation.is_freed_by_graph || allocation.is_freed_by_caller) {
        return violation("a free of what is not allocated", cudaErrorInvalidValue);
    }
    mock_card_note_free(address, allocation.bytes);
    Graph* capture = capture_of(stream);
    if (capture && capture == allocation.graph) {
        add_free_node(*capture, address, allocation);
        return cudaSuccess;
    }
    if (allocation.graph && running_capture(allocation.graph->id)) {
        violation("a running capture's memory is freed outside it");
    }
    allocation.is_freed_by_caller = true;
    set_backed(allocation, false);
    if (!allocation.graph) forget(address);
    return cudaSuccess;
}

Error back_graph_memory(const Graph& graph) {
    // torch asks that a launch first frees what the last one left allocated.
    for (Address address : graph.allocations) set_backed(graph_allocations.at(address), false);
    int64_t& pool = this_process().graph_pool_bytes;
    if (int64_t growth = backed_bytes + graph.peak_bytes - pool; growth > 0) {
        RETURN_IF_ERROR(charge(growth));
        pool += growth;
        graph_pool_peak_bytes = std::max(graph_pool_peak_bytes, pool);
    }
    for (Address address : graph.allocations) {
        GraphAllocation& allocation = graph_allocations.at(address);
        set_backed(allocation, !allocation.is_freed_by_graph);
    }
    return cudaSuccess;
}

void release_graph_memory(const Graph& graph) {
    for (Address address : graph.allocations) {
        GraphAllocation& allocation = graph_allocations.at(address);
        allocation.graph = nullptr;
        if (allocation.is_freed_by_graph || allocation.is_freed_by_caller) forget(address);
    }
}

EXPORT CUresult cuDeviceGraphMemTrim(CUdevice) {
    Lock lock;
    int64_t& pool = this_process().graph_pool_bytes;
    refund(pool - backed_bytes);
    pool = backed_bytes;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetGraphMemAttribute(CUdevice, CUgraphMem_attribute name, void* value) {
    // All of the pool counts as used, since no other allocation can have it.
    bool is_peak = name == CU_GRAPH_MEM_ATTR_USED_MEM_HIGH || name == CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH;
    *static_cast<uint64_t*>(value) = is_peak ? graph_pool_peak_bytes : this_process().graph_pool_bytes;
    return CUDA_SUCCESS;
}

EXPORT Error cudaDeviceGraphMemTrim(int device) {
    RETURN_IF_ERROR(use_context());
    return runtime_result(cuDeviceGraphMemTrim(device));
}

EXPORT Error cudaDeviceGetGraphMemAttribute(int device, cudaGraphMemAttributeType name, void* value) {
    return runtime_result(cuDeviceGetGraphMemAttribute(device, CUgraphMem_attribute(name), value));
}

EXPORT Error cudaDeviceSetGraphMemAttribute(int, cudaGraphMemAttributeType, void*) {
    graph_pool_peak_bytes = this_process().graph_pool_bytes;
    return cudaSuccess;
}
