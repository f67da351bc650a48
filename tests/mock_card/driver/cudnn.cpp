// cuDNN's graph API, which bf16 convolutions need. Every graph has one engine, and executing it is one launch.
#include <cudnn_graph.h>

#include "card.h"

struct cudnnContext {
    CUstream stream = nullptr;
};

// For the stubs too. Nothing reads a descriptor, but its handle must not be null.
EXPORT int mock_card_create_descriptor(void** descriptor) {
    static char any;
    *descriptor = &any;
    return 0;
}

EXPORT size_t cudnnGetVersion() { return CUDNN_VERSION; }
EXPORT size_t cudnnGetCudartVersion() { return CUDART_VERSION; }
EXPORT const char* cudnnGetErrorString(cudnnStatus_t) { return "an error in the mock's cuDNN"; }
EXPORT void cudnnGetLastErrorString(char* text, size_t) { *text = 0; }

EXPORT cudnnStatus_t cudnnGetProperty(libraryPropertyType name, int* value) {
    *value = name == MAJOR_VERSION ? CUDNN_MAJOR : name == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL;
    return CUDNN_STATUS_SUCCESS;
}

EXPORT cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
    *handle = new cudnnContext;
    // The real one allocates.
    return refuse_in_capture("cudnnCreate") ? CUDNN_STATUS_NOT_INITIALIZED : CUDNN_STATUS_SUCCESS;
}

EXPORT cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return CUDNN_STATUS_SUCCESS;
}

EXPORT cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
    *stream = handle->stream;
    return CUDNN_STATUS_SUCCESS;
}

EXPORT cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, cudnnBackendDescriptor_t* descriptor) {
    return cudnnStatus_t(mock_card_create_descriptor((void**)descriptor));
}

EXPORT cudnnStatus_t cudnnBackendGetAttribute(
    cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t room,
    int64_t* found, void* values) {
    bool is_number = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32;
    bool is_the_engine = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE ||
                         name == CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG;
    if (found) *found = is_number || is_the_engine;
    if (!values || !room) return CUDNN_STATUS_SUCCESS;
    bool counts_engines = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
    if (type == CUDNN_TYPE_INT64) *static_cast<int64_t*>(values) = counts_engines ? 1 : 0;
    if (type == CUDNN_TYPE_INT32) *static_cast<int32_t*>(values) = 0;
    return CUDNN_STATUS_SUCCESS;
}

EXPORT cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
    return launch(handle->stream, LIBRARY_LAUNCHES) ? CUDNN_STATUS_EXECUTION_FAILED : CUDNN_STATUS_SUCCESS;
}
