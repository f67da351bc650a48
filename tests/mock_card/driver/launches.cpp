// Kernel launches. aten's do nothing here, since the `values` library computes their ops. Triton's go to Python.
#include <elf.h>

#include <fstream>
#include <iterator>

#include "card.h"

struct CUfunc_st {
    std::string name;
    uint64_t cubin_digest;
};

namespace {

constexpr unsigned MOST_THREADS = 1024, MOST_BLOCKS_ACROSS = 65535, MOST_SHARED_BYTES = 101376;
constexpr int REGISTERS = 32, BINARY_VERSION = 86, STATIC_SHARED_BYTES = 49152, ACTIVE_BLOCKS = 2;
// The digest of a module that is no cubin, such as the PTX of torch's jiterator.
constexpr uint64_t NO_CUBIN = 1;

using TritonHook = int (*)(const char* name, uint64_t cubin_digest, const dim3* grid, void** arguments, CUstream);
TritonHook run_triton_kernel;

struct CallConfiguration {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
};
thread_local CallConfiguration pushed_configuration;

Error check_shape(dim3 grid, dim3 block, size_t shared_bytes) {
    bool grid_fits = grid.x && grid.y && grid.z && grid.y <= MOST_BLOCKS_ACROSS && grid.z <= MOST_BLOCKS_ACROSS;
    if (grid_fits && block.x * block.y * block.z <= MOST_THREADS && shared_bytes <= MOST_SHARED_BYTES) {
        return cudaSuccess;
    }
    return violation("a launch's shape is beyond the card's limits", cudaErrorInvalidConfiguration);
}

Error launch_module_kernel(
    const CUfunc_st& kernel, dim3 grid, dim3 block, unsigned shared_bytes, CUstream stream, void** arguments) {
    RETURN_IF_ERROR(check_shape(grid, block, shared_bytes));
    if (kernel.cubin_digest == NO_CUBIN) return launch(stream, ATEN_LAUNCHES);
    RETURN_IF_ERROR(launch(stream, TRITON_LAUNCHES));
    if (!run_triton_kernel) return cudaSuccess;
    ClockPause pause;
    return Error(run_triton_kernel(kernel.name.c_str(), kernel.cubin_digest, &grid, arguments, stream));
}

}  // namespace

Error launch(CUstream stream, Counter kind) {
    // CUDA allows this, but the launch would be missing from every replay.
    if (!capture_of(stream) && any_running_capture()) violation("a launch beside a running capture");
    double seconds = kind == LIBRARY_LAUNCHES ? shared().library_seconds : shared().kernel_seconds;
    return enqueue(stream, {kind, COMPUTE, seconds});
}

// For Python's stand-ins of other libraries' kernels.
EXPORT int mock_card_launch(void* stream) { return launch(CUstream(stream), ATEN_LAUNCHES); }
EXPORT void mock_card_on_triton_launch(TritonHook hook) { run_triton_kernel = hook; }

// FNV-1a, up to the section table: a loader is not told where a cubin ends.
EXPORT uint64_t mock_card_cubin_digest(const unsigned char* image) {
    if (memcmp(image, ELFMAG, SELFMAG)) return NO_CUBIN;
    uint64_t digest = 0xCBF29CE484222325;
    for (uint64_t i = 0; i < ((const Elf64_Ehdr*)image)->e_shoff; i++) digest = (digest ^ image[i]) * 0x100000001B3;
    return digest;
}

// ---- The driver's calls. A module's handle is its digest.

EXPORT CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    if (!current_context) {
        return driver_result(violation("a module is loaded with no current context", cudaErrorDeviceUninitialized));
    }
    *module = CUmodule(mock_card_cubin_digest(static_cast<const unsigned char*>(image)));
    return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
    return cuModuleLoadData(module, image);
}

EXPORT CUresult cuModuleLoad(CUmodule* module, const char* path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
    std::string image(std::istreambuf_iterator<char>(file), {});
    return cuModuleLoadData(module, image.data());
}

EXPORT CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
    *kernel = new CUfunc_st{name, uint64_t(module)};
    return CUDA_SUCCESS;
}

EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction) {
    *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MOST_THREADS
             : name == CU_FUNC_ATTRIBUTE_NUM_REGS            ? REGISTERS
                                                             : 0;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchKernel(
    CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
    unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments, void**) {
    dim3 grid(grid_x, grid_y, grid_z), block(block_x, block_y, block_z);
    return driver_result(launch_module_kernel(*kernel, grid, block, shared_bytes, stream, arguments));
}

EXPORT CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** arguments, void** extra) {
    return cuLaunchKernel(
        kernel, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY,
        config->blockDimZ, config->sharedMemBytes, config->hStream, arguments, extra);
}

// ---- The runtime's calls, and those that nvcc generates for `kernel<<<...>>>`

EXPORT Error cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t shared_bytes, cudaStream_t stream) {
    RETURN_IF_ERROR(use_context());
    RETURN_IF_ERROR(runtime_result(check_shape(grid, block, shared_bytes)));
    return runtime_result(launch(stream, ATEN_LAUNCHES));
}

EXPORT Error cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
    return cudaLaunchKernel(
        kernel, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes, config->stream);
}

EXPORT Error __cudaLaunchKernel(
    void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes, cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    pushed_configuration = {grid, block, shared_bytes, stream};
    return 0;
}

EXPORT Error __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
    *grid = pushed_configuration.grid;
    *block = pushed_configuration.block;
    *shared_bytes = pushed_configuration.shared_bytes;
    *stream = pushed_configuration.stream;
    return cudaSuccess;
}

EXPORT Error __cudaGetKernel(const void** kernel, const void* function) {
    *kernel = function;
    return cudaSuccess;
}

EXPORT void** __cudaRegisterFatBinary(void*) {
    static void* handle;
    return &handle;
}

EXPORT Error cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->maxThreadsPerBlock = MOST_THREADS;
    attributes->numRegs = REGISTERS;
    attributes->ptxVersion = attributes->binaryVersion = BINARY_VERSION;
    attributes->maxDynamicSharedSizeBytes = STATIC_SHARED_BYTES;
    return cudaSuccess;
}

EXPORT Error cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
    *blocks = ACTIVE_BLOCKS;
    return cudaSuccess;
}

EXPORT Error cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    *blocks = ACTIVE_BLOCKS;
    return cudaSuccess;
}
