// Finds the driver's functions by name, for callers that do not link them.
#include <dlfcn.h>

#include "card.h"

namespace {

void* find_function(const std::string& name) {
    static void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void* newer = dlsym(driver, (name + "_v2").c_str());
    return newer ? newer : dlsym(driver, name.c_str());
}

}  // namespace

EXPORT CUresult cuGetProcAddress_v2(
    const char* name, void** function, int, cuuint64_t flags, CUdriverProcAddressQueryResult* result) {
    bool is_per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
    *function = is_per_thread ? find_function(std::string(name) + "_ptsz") : nullptr;
    if (!*function) *function = find_function(name);
    if (result) *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

#undef cuGetProcAddress
EXPORT CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags) {
    return cuGetProcAddress_v2(name, function, version, flags, nullptr);
}

EXPORT Error cudaGetDriverEntryPointByVersion(
    const char* name, void** function, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* result) {
    *function = find_function(name);
    if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

// These tables are undocumented. A library that links the runtime statically needs them, and so finds no card.
EXPORT CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
