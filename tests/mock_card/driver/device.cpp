// An RTX 4070: its properties, its one context, and its errors.
#include "card.h"

thread_local CUcontext current_context;

namespace {

const char NAME[] = "NVIDIA GeForce RTX 4070";
const CUcontext PRIMARY_CONTEXT = CUcontext(0xC7);
constexpr int UUID_BYTE = 7;

IMMORTAL(ATTRIBUTES, const std::map<int, int>){
    {cudaDevAttrMaxThreadsPerBlock, 1024},
    {cudaDevAttrMaxBlockDimX, 1024},
    {cudaDevAttrMaxBlockDimY, 1024},
    {cudaDevAttrMaxBlockDimZ, 64},
    {cudaDevAttrMaxGridDimX, 2147483647},
    {cudaDevAttrMaxGridDimY, 65535},
    {cudaDevAttrMaxGridDimZ, 65535},
    {cudaDevAttrMaxSharedMemoryPerBlock, 49152},
    {cudaDevAttrTotalConstantMemory, 65536},
    {cudaDevAttrWarpSize, 32},
    {cudaDevAttrMaxRegistersPerBlock, 65536},
    {cudaDevAttrClockRate, 2475000},
    {cudaDevAttrTextureAlignment, 512},
    {cudaDevAttrMultiProcessorCount, 46},
    {cudaDevAttrCanMapHostMemory, 1},
    {cudaDevAttrConcurrentKernels, 1},
    {cudaDevAttrPciBusId, 1},
    {cudaDevAttrMemoryClockRate, 10501000},
    {cudaDevAttrGlobalMemoryBusWidth, 192},
    {cudaDevAttrL2CacheSize, 37748736},
    {cudaDevAttrMaxThreadsPerMultiProcessor, 1536},
    {cudaDevAttrAsyncEngineCount, 2},
    {cudaDevAttrUnifiedAddressing, 1},
    {cudaDevAttrComputeCapabilityMajor, 8},
    {cudaDevAttrComputeCapabilityMinor, 9},
    {cudaDevAttrMaxSharedMemoryPerMultiprocessor, 102400},
    {cudaDevAttrMaxRegistersPerMultiprocessor, 65536},
    {cudaDevAttrCooperativeLaunch, 1},
    {cudaDevAttrMaxSharedMemoryPerBlockOptin, 101376},
    {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
    {cudaDevAttrMaxBlocksPerMultiprocessor, 24},
    {cudaDevAttrReservedSharedMemoryPerBlock, 1024},
    {cudaDevAttrMemoryPoolsSupported, 1},
};

// CUDA's own words, since torch, ComfyUI and Kiln look for them.
IMMORTAL(ERROR_TEXTS, const std::map<int, const char*>){
    {cudaSuccess, "no error"},
    {cudaErrorInvalidValue, "invalid argument"},
    {cudaErrorMemoryAllocation, "out of memory"},
    {cudaErrorInvalidConfiguration, "invalid configuration argument"},
    {cudaErrorNoDevice, "no CUDA-capable device is detected"},
    {cudaErrorInvalidDevice, "invalid device ordinal"},
    {cudaErrorDeviceUninitialized, "invalid device context"},
    {cudaErrorInvalidResourceHandle, "invalid resource handle"},
    {cudaErrorNotReady, "device not ready"},
    {cudaErrorIllegalAddress, "an illegal memory access was encountered"},
    {cudaErrorNotSupported, "operation not supported"},
    {cudaErrorStreamCaptureUnsupported, "operation not permitted when stream is capturing"},
    {cudaErrorStreamCaptureInvalidated, "operation failed due to a previous error during capture"},
    {cudaErrorStreamCaptureUnmatched, "the capture was not initiated in this stream"},
    {cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work"},
    {cudaErrorStreamCaptureIsolation, "dependency created on uncaptured work in another stream"},
    {cudaErrorStreamCaptureImplicit, "operation would make the legacy stream depend on a capturing blocking stream"},
    {cudaErrorCapturedEvent, "operation not permitted on an event last recorded in a capturing stream"},
};

thread_local Error last_error;
bool has_context;

// Kiln builds with CUDA_VISIBLE_DEVICES=-1, and must then find no card.
bool is_hidden() {
    const char* visible = has_context ? nullptr : getenv("CUDA_VISIBLE_DEVICES");
    return visible && *visible != '0';
}

Error find_device() { return runtime_result(is_hidden() ? cudaErrorNoDevice : cudaSuccess); }

int attribute(int name) {
    auto found = ATTRIBUTES.find(name);
    return found == ATTRIBUTES.end() ? 0 : found->second;
}

void create_context() {
    this_process();
    has_context = true;
}

}  // namespace

Error runtime_result(int error) {
    if (error) last_error = Error(error);
    return Error(error);
}

Error use_context() {
    RETURN_IF_ERROR(find_device());
    create_context();
    current_context = PRIMARY_CONTEXT;
    return cudaSuccess;
}

// ---- Errors

EXPORT Error cudaPeekAtLastError() { return last_error; }
EXPORT Error cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

EXPORT const char* cudaGetErrorString(Error error) {
    auto found = ERROR_TEXTS.find(error);
    return found == ERROR_TEXTS.end() ? "unknown error" : found->second;
}

EXPORT const char* cudaGetErrorName(Error error) { return cudaGetErrorString(error); }

EXPORT CUresult cuGetErrorString(CUresult error, const char** text) {
    *text = cudaGetErrorString(Error(error));
    return CUDA_SUCCESS;
}

// ---- The driver's view

EXPORT CUresult cuInit(unsigned) { return is_hidden() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }

EXPORT CUresult cuDriverGetVersion(int* version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    *device = ordinal;
    return is_hidden() ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetCount(int* devices) {
    *devices = !is_hidden();
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetName(char* name, int length, CUdevice) {
    snprintf(name, length, "%s", NAME);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice) {
    memset(uuid, UUID_BYTE, sizeof *uuid);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) {
    *bytes = shared().total_bytes;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) {
    *value = attribute(name);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = current_context;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxSetCurrent(CUcontext context) {
    current_context = context;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetDevice(CUdevice* device) {
    *device = 0;
    return current_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
    create_context();
    *context = PRIMARY_CONTEXT;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
    *flags = 0;
    *is_active = has_context;
    return CUDA_SUCCESS;
}

// ---- The runtime's view

EXPORT Error cudaDriverGetVersion(int* version) { return Error(cuDriverGetVersion(version)); }
EXPORT Error cudaRuntimeGetVersion(int* version) { return Error(cuDriverGetVersion(version)); }
EXPORT Error cudaSetDevice(int device) { return device ? runtime_result(cudaErrorInvalidDevice) : use_context(); }

EXPORT Error cudaGetDeviceCount(int* devices) {
    cuDeviceGetCount(devices);
    return find_device();
}

EXPORT Error cudaGetDevice(int* device) {
    *device = 0;
    return find_device();
}

EXPORT Error cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
    *value = attribute(name);
    return find_device();
}

EXPORT Error cudaDeviceGetPCIBusId(char* id, int length, int) {
    snprintf(id, length, "0000:01:00.0");
    return cudaSuccess;
}

EXPORT Error cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    RETURN_IF_ERROR(find_device());
    cudaDeviceProp& card = *properties = {};
    cuDeviceGetName(card.name, sizeof card.name, device);
    cuDeviceGetUuid(&card.uuid, device);
    card.totalGlobalMem = shared().total_bytes;
    card.major = attribute(cudaDevAttrComputeCapabilityMajor);
    card.minor = attribute(cudaDevAttrComputeCapabilityMinor);
    card.multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
    card.warpSize = attribute(cudaDevAttrWarpSize);
    card.sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
    card.sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    card.sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    card.regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
    card.regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
    card.totalConstMem = attribute(cudaDevAttrTotalConstantMemory);
    card.maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
    for (int axis = 0; axis < 3; axis++) {
        card.maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
        card.maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
    }
    card.maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
    card.maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
    card.l2CacheSize = attribute(cudaDevAttrL2CacheSize);
    card.memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
    card.unifiedAddressing = attribute(cudaDevAttrUnifiedAddressing);
    card.memoryPoolsSupported = attribute(cudaDevAttrMemoryPoolsSupported);
    card.canMapHostMemory = attribute(cudaDevAttrCanMapHostMemory);
    card.concurrentKernels = attribute(cudaDevAttrConcurrentKernels);
    card.cooperativeLaunch = attribute(cudaDevAttrCooperativeLaunch);
    card.pciBusID = attribute(cudaDevAttrPciBusId);
    return cudaSuccess;
}
