/* The NVIDIA functions that need an implementation for onnxruntime to detect a GPU. All others return success.
 * Memory is the host's, and no kernel runs, so results are zeros. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static size_t allocated_bytes;
size_t get_allocated_bytes(void) { return allocated_bytes; }

/* Each block's size is stored in a header. */
int cudaMalloc(void **block, size_t size) {
  size_t *start = calloc(1, size + 256);
  allocated_bytes += *start = size;
  *block = (char *)start + 256;
  return 0;
}
int cudaFree(void *block) {
  size_t *start = block ? (size_t *)((char *)block - 256) : NULL;
  allocated_bytes -= start ? *start : 0;
  free(start);
  return 0;
}
int cudaMallocHost(void **block, size_t size) { return !(*block = calloc(1, size)); }
int cudaFreeHost(void *block) { free(block); return 0; }
int cudaMemcpy(void *to, void *from, size_t size) { memmove(to, from, size); return 0; }
int cudaMemcpyAsync(void *to, void *from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemGetInfo(size_t *available, size_t *total) { *available = *total = 16ul << 30; return 0; }

#define DEFINE_GETTER(name, type, value) int name(type *out) { *out = (type)value; return 0; }
DEFINE_GETTER(cuDeviceGetCount, int, 1)
DEFINE_GETTER(cudaGetDeviceCount, int, 1)
DEFINE_GETTER(cudaGetDevice, int, 0)
DEFINE_GETTER(cudaDriverGetVersion, int, 13000)
DEFINE_GETTER(cudaRuntimeGetVersion, int, 13000)
DEFINE_GETTER(cudaDeviceGetAttribute, int, 8)
DEFINE_GETTER(cudaStreamCreateWithFlags, void *, 8)
DEFINE_GETTER(cudaEventCreateWithFlags, void *, 8)
DEFINE_GETTER(cudaGraphInstantiate, void *, 8)
DEFINE_GETTER(cublasCreate_v2, void *, 8)
DEFINE_GETTER(cublasLtCreate, void *, 8)
DEFINE_GETTER(cudnnCreate, void *, 8)
int cudaStreamEndCapture(void *stream, void **graph) { *graph = (void *)8; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
size_t cudnnGetVersion(void) { return 90100; }

int cudaGetDeviceProperties(int *properties) {
  memset(properties, 0, 400);
  int sizes[] = {1024, 1024, 1024, 64, INT32_MAX, 65535, 65535};
  properties[77] = 32;                        /* warpSize */
  memcpy(properties + 80, sizes, sizeof sizes); /* maxThreadsPerBlock, maxThreadsDim and maxGridSize */
  properties[90] = 8;                         /* major */
  return 0;
}

int cudnnGetReductionWorkspaceSize(void *handle, void *descriptor, void *from, void *to, size_t *size) { return *size = 0; }
int cudnnGetReductionIndicesSize(void *handle, void *descriptor, void *from, void *to, size_t *size) { return *size = 0; }
int cudnnBackendCreateDescriptor(int kind, void **descriptor) { *descriptor = (void *)8; return 0; }
/* There is one engine for each convolution, and it needs no workspace. */
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t capacity, int64_t *count, void *out) {
  enum { INT64 = 3, DESCRIPTOR = 15 };
  if (count) *count = type == DESCRIPTOR || type == INT64;
  if (type == INT64 && capacity > 0) *(int64_t *)out = 0;
  return 0;
}
