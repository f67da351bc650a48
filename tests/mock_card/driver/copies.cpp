// Copies and fills.
#include "card.h"

namespace {

// CUDA stages an upload of pageable memory up to this size, and makes the host wait for a larger one.
constexpr size_t MOST_STAGED_BYTES = 64 << 10;

Error check_bounds(const void* pointer, size_t bytes) {
    if (!is_on_card(pointer) || mock_card_end_of_allocation(Address(pointer)) >= Address(pointer) + bytes) {
        return cudaSuccess;
    }
    return violation("a copy or fill outside an allocation", cudaErrorInvalidValue);
}

Error move_bytes(void* target, const void* source, size_t bytes) {
    if (shared().has_values) {
        RETURN_IF_ERROR(check_bounds(target, bytes));
        RETURN_IF_ERROR(check_bounds(source, bytes));
        memmove(host_bytes(target), host_bytes(source), bytes);
    } else if (!is_on_card(target)) {
        // Numbers read as zero and a lone bool as true, so that checks for NaN and comparisons pass.
        memset(target, bytes == 1, bytes);
    }
    return cudaSuccess;
}

Error copy(void* target, const void* source, size_t bytes, CUstream stream) {
    if (!bytes) return cudaSuccess;
    RETURN_IF_ERROR(check_bounds(target, bytes));
    RETURN_IF_ERROR(check_bounds(source, bytes));
    Engine engine = !is_on_card(source) ? UPLOAD : !is_on_card(target) ? DOWNLOAD : COMPUTE;
    bool is_pageable = engine != COMPUTE && !is_pinned(engine == UPLOAD ? source : target);
    if (is_pageable && capture_of(stream)) violation("a capture copies pageable memory");
    if (engine == UPLOAD) count(UPLOADED_BYTES, bytes);
    double seconds = engine == COMPUTE ? shared().kernel_seconds : bytes * shared().link_seconds_per_byte;
    RETURN_IF_ERROR(enqueue(stream, {COPIES, engine, seconds, [=] { return move_bytes(target, source, bytes); }}));
    if (is_pageable && (engine == DOWNLOAD || bytes > MOST_STAGED_BYTES)) wait_until(stream_state(stream).idle_at);
    return cudaSuccess;
}

}  // namespace

EXPORT CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
    return driver_result(copy((void*)target, source, bytes, stream));
}

EXPORT Error cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    RETURN_IF_ERROR(use_context());
    return runtime_result(copy(target, source, bytes, stream));
}

EXPORT Error cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
    RETURN_IF_ERROR(runtime_result(refuse_in_capture("cudaMemcpy")));
    RETURN_IF_ERROR(cudaMemcpyAsync(target, source, bytes, kind, nullptr));
    return cudaStreamSynchronize(nullptr);
}

EXPORT Error cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
    RETURN_IF_ERROR(use_context());
    auto fill = [=] {
        if (!shared().has_values || !bytes) return cudaSuccess;
        RETURN_IF_ERROR(check_bounds(target, bytes));
        memset(host_bytes(target), value, bytes);
        return cudaSuccess;
    };
    return runtime_result(enqueue(stream, {COPIES, COMPUTE, shared().kernel_seconds, fill}));
}

EXPORT Error cudaMemset(void* target, int value, size_t bytes) {
    return cudaMemsetAsync(target, value, bytes, nullptr);
}
