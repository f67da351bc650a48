// cuBLAS and cuBLASLt. A product is one launch that uses its workspace, and the `values` library computes it.

// cuBLAS's header wants only the names of the 16-bit types, whose own headers need one that torch does not install.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
struct __half;
struct __nv_bfloat16;
#include <cublasLt.h>

#include "card.h"

struct cublasContext {
    CUstream stream = nullptr;
    Address workspace = 0;
};

namespace {

cublasStatus_t multiply(CUstream stream, Address workspace) {
    use_workspace(stream, workspace);
    return launch(stream, LIBRARY_LAUNCHES) ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

}  // namespace

// For the stubs of the many kinds of product.
EXPORT int mock_card_cublas_product(cublasHandle_t handle) { return multiply(handle->stream, handle->workspace); }

EXPORT cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
    *handle = new cublasContext;
    // The real one allocates.
    return refuse_in_capture("cublasCreate") ? CUBLAS_STATUS_NOT_INITIALIZED : CUBLAS_STATUS_SUCCESS;
}

EXPORT cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
    // As in cuBLAS, this also goes back to the library's own workspace.
    *handle = {stream};
    return CUBLAS_STATUS_SUCCESS;
}

EXPORT cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void* workspace, size_t) {
    handle->workspace = Address(workspace);
    // From here on a capture's use of it is not the first, even if no product runs before.
    if (!capture_of(handle->stream)) use_workspace(handle->stream, handle->workspace);
    return CUBLAS_STATUS_SUCCESS;
}

EXPORT cublasStatus_t cublasGetMathMode(cublasHandle_t, cublasMath_t* mode) {
    *mode = CUBLAS_DEFAULT_MATH;
    return CUBLAS_STATUS_SUCCESS;
}

EXPORT cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t, cublasPointerMode_t* mode) {
    *mode = CUBLAS_POINTER_MODE_HOST;
    return CUBLAS_STATUS_SUCCESS;
}

EXPORT size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

EXPORT cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
    cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int, cublasLtMatmulHeuristicResult_t results[], int* found) {
    results[0] = {};
    *found = 1;
    return CUBLAS_STATUS_SUCCESS;
}

EXPORT cublasStatus_t cublasLtMatmul(
    cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*, cublasLtMatrixLayout_t, const void*,
    cublasLtMatrixLayout_t, const void*, const void*, cublasLtMatrixLayout_t, void*, cublasLtMatrixLayout_t,
    const cublasLtMatmulAlgo_t*, void* workspace, size_t, cudaStream_t stream) {
    return multiply(stream, Address(workspace));
}
