/* Stands in for libcuda.so.1 as far as torch's static launcher needs it. A function's handle is its name. */

#include <stdint.h>
#include <string.h>

void (*on_launch)(const char* name, unsigned blocks, unsigned threads, void* stream, void** parameters);

int cuLaunchKernel(const char* function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height,
                   unsigned depth, unsigned shared_bytes, void* stream, void** parameters, void** extra) {
  on_launch(function, x * y * z, width * height * depth, stream, parameters);
  return 0;
}

int cuModuleGetFunction(char** function, void* module, const char* name) { return *function = strdup(name), 0; }
int cuModuleLoad(void** module, const char* path) { return *module = &on_launch, 0; }
int cuModuleLoadData(void** module, const void* image) { return *module = &on_launch, 0; }
int cuCtxGetCurrent(void** context) { return *context = &on_launch, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) { return *value = 48 << 10, 0; }
int cuFuncGetAttribute(int* value, int attribute, void* function) { return *value = 0, 0; }
int cuPointerGetAttribute(uint64_t* value, int attribute, uint64_t pointer) { return *value = pointer, 0; }
