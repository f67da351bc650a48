// Stream capture with its rules, and the replay of what was captured.
#include <pthread.h>

#include "card.h"

namespace {

IMMORTAL(captures, std::map<uint64_t, Graph*>);
uint64_t last_capture_id;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool prohibits_unsafe_calls(const Graph& capture) {
    if (thread_mode == cudaStreamCaptureModeRelaxed || capture.mode == cudaStreamCaptureModeRelaxed) return false;
    if (pthread_equal(capture.thread, pthread_self())) return true;
    return thread_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
}

void release(Graph* graph) {
    {
        Lock lock;
        if (--graph->references) return;
        count(GRAPHS_DESTROYED);
        release_graph_memory(*graph);
    }
    // Outside the lock, since its work may hold Python's tensors.
    delete graph;
}

Error finish_capture(Graph& capture) {
    Lock lock;
    captures.erase(capture.id);
    bool is_joined = true;
    for (auto [stream, has_loose_work] : capture.has_loose_work) {
        stream->capture = nullptr;
        is_joined &= stream == capture.origin || !has_loose_work;
    }
    if (capture.is_invalidated) return cudaErrorStreamCaptureInvalidated;
    return is_joined ? cudaSuccess : violation("a capture ends with unjoined work", cudaErrorStreamCaptureUnjoined);
}

Error replay(Graph& graph, CUstream stream) {
    {
        Lock lock;
        if (Graph* capture = capture_of(stream)) return invalidate(capture, "a graph launch in a capture");
        RETURN_IF_ERROR(check_workspaces(graph));
        RETURN_IF_ERROR(back_graph_memory(graph));
        count(GRAPH_NODES, graph.nodes);
    }
    auto run_nodes = [&graph] {
        for (Work& work : graph.work) RETURN_IF_ERROR(work());
        return cudaSuccess;
    };
    return enqueue(stream, {GRAPH_LAUNCHES, COMPUTE, graph.seconds, run_nodes});
}

}  // namespace

Graph* running_capture(uint64_t id) {
    auto found = captures.find(id);
    return found == captures.end() ? nullptr : found->second;
}

Graph* any_running_capture() { return captures.empty() ? nullptr : captures.begin()->second; }

Error invalidate(Graph* capture, const std::string& rule, Error error) {
    capture->is_invalidated = true;
    return violation(rule, error);
}

Error refuse_in_capture(const char* call) {
    Lock lock;
    for (auto [id, capture] : captures) {
        if (prohibits_unsafe_calls(*capture)) return invalidate(capture, std::string(call) + " in a capture");
    }
    return cudaSuccess;
}

EXPORT int mock_card_is_capturing(void* stream) { return capture_of(CUstream(stream)) != nullptr; }

EXPORT void mock_card_capture_work(void* stream, int (*run)(void*), void* argument, void (*drop)(void*)) {
    std::shared_ptr<void> owned(argument, drop ? drop : +[](void*) {});
    capture_of(CUstream(stream))->work.push_back([=] { return Error(run(owned.get())); });
}

EXPORT Error cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(thread_mode, *mode);
    return cudaSuccess;
}

EXPORT Error cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    Lock lock;
    if (is_default_stream(stream) || capture_of(stream)) {
        const char* rule = "a capture of the default stream, or of a capturing one";
        return runtime_result(violation(rule, cudaErrorStreamCaptureUnsupported));
    }
    count(CAPTURES);
    stream->capture = new Graph{++last_capture_id, mode, pthread_self(), stream, {{stream, false}}};
    captures[last_capture_id] = stream->capture;
    return cudaSuccess;
}

EXPORT Error cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    *graph = nullptr;
    Graph* capture = capture_of(stream);
    if (!capture || capture->origin != stream) {
        return runtime_result(violation("a capture ends where it did not begin", cudaErrorStreamCaptureUnmatched));
    }
    if (Error error = finish_capture(*capture)) {
        release(capture);
        return runtime_result(error);
    }
    *graph = cudaGraph_t(capture);
    return cudaSuccess;
}

EXPORT Error cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    Graph* capture = capture_of(stream);
    *status = !capture                  ? cudaStreamCaptureStatusNone
              : capture->is_invalidated ? cudaStreamCaptureStatusInvalidated
                                        : cudaStreamCaptureStatusActive;
    return use_context();
}

EXPORT Error cudaStreamGetCaptureInfo(
    cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
    const cudaGraphNode_t** dependencies, const cudaGraphEdgeData** edges, size_t* dependency_count) {
    Graph* capture = capture_of(stream);
    if (id) *id = capture ? capture->id : 0;
    if (graph) *graph = cudaGraph_t(capture);
    if (dependencies) *dependencies = nullptr;
    if (edges) *edges = nullptr;
    if (dependency_count) *dependency_count = 0;
    return cudaStreamIsCapturing(stream, status);
}

EXPORT Error cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* nodes) {
    *nodes = ((Graph*)graph)->nodes;
    return cudaSuccess;
}

EXPORT Error cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long) {
    Lock lock;
    ((Graph*)graph)->references++;
    *instance = cudaGraphExec_t(graph);
    return cudaSuccess;
}

EXPORT Error cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(instance, graph, flags);
}

EXPORT Error cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
    return runtime_result(replay(*(Graph*)instance, stream));
}

EXPORT Error cudaGraphDestroy(cudaGraph_t graph) {
    RETURN_IF_ERROR(runtime_result(refuse_in_capture("destroying a graph")));
    release((Graph*)graph);
    return cudaSuccess;
}

EXPORT Error cudaGraphExecDestroy(cudaGraphExec_t instance) { return cudaGraphDestroy(cudaGraph_t(instance)); }
