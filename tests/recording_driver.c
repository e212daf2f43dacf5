// Stands in for the CUDA driver, with the declarations of the real cuda.h, and prints each call.
#include <cuda.h>
#include <stdio.h>
#include <string.h>

#define RECORD(...) return printf(__VA_ARGS__), putchar('\n'), fflush(stdout), CUDA_SUCCESS
// Every handle needs more than 32 bits.
#define CONTEXT ((CUcontext)0xc00000000)
#define MODULE ((CUmodule)0xd00000000)

// If set, it is shown each launch while the kernel's argument is still there to be read.
void (*on_launch)(const char* kernel, const void* params, unsigned blocks, int early);
static char kernels[256][32];  // function i has the handle MODULE + i
static int kernel_count;

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index + 10, CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult error, const char** name) {
  return *name = error == CUDA_ERROR_INVALID_IMAGE ? "INVALID_IMAGE" : NULL, CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = CONTEXT;
  RECORD("retain %d", device);
}
CUresult cuCtxPushCurrent(CUcontext context) { RECORD("push %p", context); }
CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = CONTEXT;
  RECORD("pop");
}
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return *module = MODULE, memcmp(image, "cu\0bin", 6) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (++kernel_count == 256) return CUDA_ERROR_OUT_OF_MEMORY;
  snprintf(kernels[kernel_count], sizeof *kernels, "%s", name);
  return *function = (CUfunction)((char*)module + kernel_count), CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_UNKNOWN;
  RECORD("allow %p %d", function, value);
}
CUresult cuMemsetD32Async(CUdeviceptr at, unsigned value, size_t words, CUstream stream) {
  RECORD("set %#llx %u %zu on %p", at, value, words, stream);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction f, void** arguments, void** extra) {
  if (extra) return CUDA_ERROR_INVALID_VALUE;
  int early = c->numAttrs == 1 &&
              c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
              c->attrs->value.programmaticStreamSerializationAllowed == 1;
  if (on_launch) on_launch(kernels[(char*)f - (char*)MODULE], *arguments, c->gridDimX, early);
  RECORD("launch %p %ux%ux%u %ux%ux%u %u %p on %p early=%d", f, c->gridDimX, c->gridDimY,
         c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, c->sharedMemBytes, *arguments,
         c->hStream, early);
}
