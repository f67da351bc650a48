// Streams, events, and waiting for them.
#include "card.h"

struct CUevent_st {
    bool is_recorded = false;
    // Of the capture that it was last recorded in, or 0.
    uint64_t capture_id = 0;
    double reached_at = 0;
};

namespace {

constexpr int HIGHEST_PRIORITY = -5;
CUstream_st default_stream;

Error check_stream_query(CUstream stream) {
    Lock lock;
    if (Graph* capture = capture_of(stream)) return invalidate(capture, "a sync or query of a capturing stream");
    return refuse_in_capture("a stream's sync or query");
}

Error check_event_query(CUevent event) {
    Lock lock;
    if (Graph* capture = running_capture(event->capture_id)) {
        return invalidate(capture, "a sync or query of a captured event", cudaErrorCapturedEvent);
    }
    return refuse_in_capture("an event's sync or query");
}

Error synchronize(double time) {
    count(SYNCS);
    wait_until(time);
    return cudaSuccess;
}

Error query(double time) { return time > mock_card_now() ? cudaErrorNotReady : cudaSuccess; }

Error wait_for_event(CUstream stream, CUevent event, unsigned flags) {
    Lock lock;
    CUstream_st& waiter = stream_state(stream);
    Graph* source = running_capture(event->capture_id);
    if (source && !waiter.capture) {
        if (is_default_stream(stream)) {
            return invalidate(source, "the default stream waits for a captured event", cudaErrorStreamCaptureImplicit);
        }
        waiter.capture = source;
        source->has_loose_work[stream] = false;
    } else if (!waiter.capture) {
        waiter.idle_at = std::max(waiter.idle_at, event->reached_at);
    } else if (source != waiter.capture && event->is_recorded && !(flags & cudaEventWaitExternal)) {
        return invalidate(
            waiter.capture, "a capture waits for an event from outside it", cudaErrorStreamCaptureIsolation);
    }
    return cudaSuccess;
}

}  // namespace

bool is_default_stream(CUstream stream) {
    return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

CUstream_st& stream_state(CUstream stream) { return is_default_stream(stream) ? default_stream : *stream; }

Error enqueue(CUstream stream, Task task) {
    CUstream_st& state = stream_state(stream);
    if (Graph* capture = state.capture) {
        Lock lock;
        if (capture->is_invalidated) return cudaErrorStreamCaptureInvalidated;
        capture->nodes++;
        capture->seconds += task.seconds;
        capture->has_loose_work[stream] = true;
        if (task.work) capture->work.push_back(std::move(task.work));
        return cudaSuccess;
    }
    count(task.counter);
    state.idle_at = schedule(task.engine, state.idle_at, task.seconds);
    if (!task.work) return cudaSuccess;
    ClockPause pause;
    return task.work();
}

// ---- The device

EXPORT CUresult cuCtxSynchronize() {
    Lock lock;
    if (Graph* capture = any_running_capture()) return driver_result(invalidate(capture, "a device sync in a capture"));
    return driver_result(synchronize(device_idle_at()));
}

EXPORT Error cudaDeviceSynchronize() {
    RETURN_IF_ERROR(use_context());
    return runtime_result(cuCtxSynchronize());
}

// ---- Streams

EXPORT Error cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
    *lowest = 0;
    *highest = HIGHEST_PRIORITY;
    return use_context();
}

EXPORT Error cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
    RETURN_IF_ERROR(use_context());
    *stream = new CUstream_st{priority};
    return cudaSuccess;
}

EXPORT Error cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

EXPORT Error cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

EXPORT Error cudaStreamGetPriority(cudaStream_t stream, int* priority) {
    *priority = stream_state(stream).priority;
    return cudaSuccess;
}

EXPORT Error cudaStreamQuery(cudaStream_t stream) {
    RETURN_IF_ERROR(use_context());
    RETURN_IF_ERROR(runtime_result(check_stream_query(stream)));
    return query(stream_state(stream).idle_at);
}

EXPORT Error cudaStreamSynchronize(cudaStream_t stream) {
    RETURN_IF_ERROR(use_context());
    RETURN_IF_ERROR(runtime_result(check_stream_query(stream)));
    return synchronize(stream_state(stream).idle_at);
}

EXPORT Error cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return runtime_result(wait_for_event(stream, event, flags));
}

// ---- Events

EXPORT CUresult cuEventCreate(CUevent* event, unsigned) {
    *event = new CUevent_st;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuEventDestroy(CUevent event) {
    delete event;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuEventRecord(CUevent event, CUstream stream) {
    Lock lock;
    Graph* capture = capture_of(stream);
    *event = {true, capture ? capture->id : 0, std::max(mock_card_now(), stream_state(stream).idle_at)};
    if (capture) capture->has_loose_work[stream] = false;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuEventSynchronize(CUevent event) {
    Error error = check_event_query(event);
    return driver_result(error ? error : synchronize(event->reached_at));
}

EXPORT Error cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
    RETURN_IF_ERROR(use_context());
    return runtime_result(cuEventCreate(event, flags));
}

EXPORT Error cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
EXPORT Error cudaEventDestroy(cudaEvent_t event) { return runtime_result(cuEventDestroy(event)); }
EXPORT Error cudaEventSynchronize(cudaEvent_t event) { return runtime_result(cuEventSynchronize(event)); }

EXPORT Error cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return runtime_result(cuEventRecord(event, stream));
}

EXPORT Error cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

EXPORT Error cudaEventQuery(cudaEvent_t event) {
    RETURN_IF_ERROR(runtime_result(check_event_query(event)));
    return query(event->reached_at);
}

EXPORT Error cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (!start->is_recorded || !end->is_recorded) return runtime_result(cudaErrorInvalidResourceHandle);
    RETURN_IF_ERROR(query(std::max(start->reached_at, end->reached_at)));
    *milliseconds = 1e3 * (end->reached_at - start->reached_at);
    return cudaSuccess;
}
