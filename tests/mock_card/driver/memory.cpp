// cudaMalloc and cudaMallocAsync. Unlike a real one, the latter's pool returns freed memory to the card at once.
#include "card.h"

namespace {

const cudaMemPool_t DEFAULT_POOL = cudaMemPool_t(8);
uint64_t pool_bytes, pool_peak_bytes;

Error allocate(CUdeviceptr* address, uint64_t bytes) {
    RETURN_IF_ERROR(charge(rounded(bytes)));
    count(ALLOCATIONS);
    *address = new_range(rounded(bytes));
    return cudaSuccess;
}

Error deallocate(Address address) {
    uint64_t bytes = range_bytes(address);
    if (!bytes) return violation("a free of what is not allocated", cudaErrorInvalidValue);
    mock_card_note_free(address, bytes);
    refund(bytes);
    drop_range(address);
    return cudaSuccess;
}

Error allocate_now(CUdeviceptr* address, uint64_t bytes) {
    Lock lock;
    RETURN_IF_ERROR(refuse_in_capture("cudaMalloc"));
    return allocate(address, bytes);
}

Error free_now(Address address) {
    Lock lock;
    RETURN_IF_ERROR(refuse_in_capture("cudaFree"));
    if (!address) return cudaSuccess;
    wait_until(device_idle_at());
    return is_graph_memory(address) ? free_graph_memory(address, nullptr) : deallocate(address);
}

Error allocate_on_stream(CUdeviceptr* address, uint64_t bytes, CUstream stream) {
    Lock lock;
    if (Graph* capture = capture_of(stream)) return allocate_in_capture(*capture, (Address*)address, bytes);
    RETURN_IF_ERROR(allocate(address, bytes));
    pool_bytes += rounded(bytes);
    pool_peak_bytes = std::max(pool_peak_bytes, pool_bytes);
    return cudaSuccess;
}

Error free_on_stream(Address address, CUstream stream) {
    Lock lock;
    if (!address) return cudaSuccess;
    if (is_graph_memory(address)) return free_graph_memory(address, stream);
    if (capture_of(stream)) return violation("a capture frees memory from outside it", cudaErrorInvalidValue);
    pool_bytes -= std::min(pool_bytes, range_bytes(address));
    return deallocate(address);
}

}  // namespace

// ---- The driver's calls. comfy-aimdo patches their first bytes, so the runtime's must go through them.

EXPORT CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) { return driver_result(allocate_now(address, bytes)); }
EXPORT CUresult cuMemFree(CUdeviceptr address) { return driver_result(free_now(address)); }

EXPORT CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
    return driver_result(allocate_on_stream(address, bytes, stream));
}

EXPORT CUresult cuMemAllocAsync_ptsz(CUdeviceptr* address, size_t bytes, CUstream stream) {
    return driver_result(allocate_on_stream(address, bytes, stream));
}

EXPORT CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
    return driver_result(free_on_stream(address, stream));
}

EXPORT CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream) {
    return driver_result(free_on_stream(address, stream));
}

EXPORT CUresult cuMemGetInfo(size_t* free, size_t* total) {
    Lock lock;
    *free = free_bytes();
    *total = shared().total_bytes;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuPointerGetAttribute(void* value, CUpointer_attribute name, CUdeviceptr address) {
    bool on_card = is_on_card((void*)address);
    if (!on_card && !is_pinned((void*)address)) return CUDA_ERROR_INVALID_VALUE;
    if (name == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
        *static_cast<CUdeviceptr*>(value) = address;
    } else if (name == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        *static_cast<int*>(value) = on_card ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    } else {
        *static_cast<int*>(value) = 0;
    }
    return CUDA_SUCCESS;
}

// ---- The runtime's calls

EXPORT Error cudaMalloc(void** pointer, size_t bytes) {
    RETURN_IF_ERROR(use_context());
    return runtime_result(cuMemAlloc((CUdeviceptr*)pointer, bytes));
}

EXPORT Error cudaFree(void* pointer) {
    RETURN_IF_ERROR(use_context());
    return pointer ? runtime_result(cuMemFree(CUdeviceptr(pointer))) : cudaSuccess;
}

EXPORT Error cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t stream) {
    RETURN_IF_ERROR(use_context());
    return runtime_result(cuMemAllocAsync((CUdeviceptr*)pointer, bytes, stream));
}

EXPORT Error cudaFreeAsync(void* pointer, cudaStream_t stream) {
    RETURN_IF_ERROR(use_context());
    return runtime_result(cuMemFreeAsync(CUdeviceptr(pointer), stream));
}

EXPORT Error cudaMemGetInfo(size_t* free, size_t* total) {
    RETURN_IF_ERROR(use_context());
    return runtime_result(cuMemGetInfo(free, total));
}

EXPORT Error cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) {
    *pool = DEFAULT_POOL;
    return use_context();
}

EXPORT Error cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr name, void* value) {
    bool is_peak = name == cudaMemPoolAttrReservedMemHigh || name == cudaMemPoolAttrUsedMemHigh;
    *static_cast<uint64_t*>(value) = is_peak ? pool_peak_bytes : pool_bytes;
    return cudaSuccess;
}

EXPORT Error cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr name, void*) {
    if (name == cudaMemPoolAttrUsedMemHigh) pool_peak_bytes = pool_bytes;
    return cudaSuccess;
}

EXPORT Error cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    *attributes = {};
    attributes->type = is_on_card(pointer)  ? cudaMemoryTypeDevice
                       : is_pinned(pointer) ? cudaMemoryTypeHost
                                            : cudaMemoryTypeUnregistered;
    attributes->devicePointer = const_cast<void*>(pointer);
    return cudaSuccess;
}
