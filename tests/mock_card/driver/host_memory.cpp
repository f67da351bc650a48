// Pinned host memory.
#include "card.h"

namespace {

constexpr size_t PINNED_ALIGNMENT = 4096;
IMMORTAL(pinned_sizes, std::map<const char*, size_t>);

}  // namespace

bool is_pinned(const void* pointer) {
    Lock lock;
    auto found = pinned_sizes.upper_bound(static_cast<const char*>(pointer));
    if (found == pinned_sizes.begin()) return false;
    --found;
    return pointer < found->first + found->second;
}

EXPORT CUresult cuMemHostRegister(void* pointer, size_t bytes, unsigned) {
    Lock lock;
    bool is_new = pinned_sizes.emplace(static_cast<char*>(pointer), bytes).second;
    return is_new ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
}

EXPORT CUresult cuMemHostUnregister(void* pointer) {
    Lock lock;
    return pinned_sizes.erase(static_cast<char*>(pointer)) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

EXPORT CUresult cuMemAllocHost(void** pointer, size_t bytes) {
    if (Error error = refuse_in_capture("cudaHostAlloc")) return driver_result(error);
    if (posix_memalign(pointer, PINNED_ALIGNMENT, std::max<size_t>(bytes, 1))) return CUDA_ERROR_OUT_OF_MEMORY;
    return cuMemHostRegister(*pointer, bytes, 0);
}

EXPORT CUresult cuMemFreeHost(void* pointer) {
    cuMemHostUnregister(pointer);
    free(pointer);
    return CUDA_SUCCESS;
}

EXPORT Error cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
    RETURN_IF_ERROR(use_context());
    return runtime_result(cuMemAllocHost(pointer, bytes));
}

EXPORT Error cudaHostRegister(void* pointer, size_t bytes, unsigned flags) {
    RETURN_IF_ERROR(use_context());
    return runtime_result(cuMemHostRegister(pointer, bytes, flags));
}

EXPORT Error cudaMallocHost(void** pointer, size_t bytes) { return cudaHostAlloc(pointer, bytes, 0); }
EXPORT Error cudaFreeHost(void* pointer) { return runtime_result(cuMemFreeHost(pointer)); }
EXPORT Error cudaHostUnregister(void* pointer) { return runtime_result(cuMemHostUnregister(pointer)); }
