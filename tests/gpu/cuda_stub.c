/* Two cards whose memory is the host's and whose kernels do nothing. See cuda_stubs.py. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static __thread int current, last_error;

static void note(const char *what) {
    FILE *log = fopen(getenv("STUB_LOG"), "a");
    const char *order = getenv("CUDA_DEVICE_ORDER");
    fprintf(log, "%s %d %s\n", what, current, order ? order : "FASTEST_FIRST");
    fclose(log);
}

int cudaGetDeviceCount(int *count) { *count = 2; return 0; }
int cudaSetDevice(int device) { current = device; return 0; }
int cudaGetDevice(int *device) { *device = current; return 0; }
int cudaGetDeviceProperties(int *properties, int device) {
    memset(properties, 0, 256);
    for (int field = 64; field < 252; field++) properties[field] = 1024;
    properties[77] = 32, properties[90] = 8, properties[91] = 6; /* Warp size and capability. */
    return 0;
}

int cudaMalloc(void **memory, size_t size) { note("cudaMalloc"); *memory = calloc(1, size); return 0; }
int cudaMallocHost(void **memory, size_t size) { *memory = calloc(1, size); return 0; }
int cudaMemcpy(void *to, void *from, size_t size, int kind) {
    if (kind == 2) memset(to, 0, size); /* To the host: zeros, since nothing was computed. */
    else memmove(to, from, size);
    return 0;
}
int cudaMemcpyAsync(void *to, void *from, size_t size, int kind) {
    return cudaMemcpy(to, from, size, kind);
}

int cudaFuncGetAttributes(int *of) { of[6] = 1024, of[8] = of[9] = 86; return 0; }
int cudaDeviceGetAttribute(int *value) { *value = 1024; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 1; return 0; }

int __cudaLaunchKernel(void) { return last_error = getenv("STUB_NO_KERNEL_IMAGE") ? 209 : 0; }
int cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
const char *cudaGetErrorName(int error) { return "cudaErrorNoKernelImageForDevice"; }
const char *cudaGetErrorString(int error) {
    return "no kernel image is available for execution on the device";
}

size_t cudnnGetVersion(void) { return 92000; }
int cudnnCreate(void **handle) { *handle = malloc(1); return 0; }
int cudnnBackendCreateDescriptor(int kind, void **descriptor) { return cudnnCreate(descriptor); }
int cudnnBackendGetAttribute(void *of, int name, int type, long wanted, long *count, void *value) {
    if (name == 303 || name == 304 || name == 402) memset(value, 0, name == 304 ? 4 : 8); /* Sizes. */
    if (count) *count = name / 100 != 13; /* One of everything, but an engine has no notes. */
    return 0;
}
