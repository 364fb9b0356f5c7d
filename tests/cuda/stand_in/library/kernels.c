// Kernels, streams, graphs and errors. A kernel is counted and never run, so all work is done as soon as it is asked for.
//
// Most functions here ignore most of their arguments. Each is declared only as far as the last one that it uses, which
// is why this file leaves out CUDA's declarations of them.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdio.h>
#include <string.h>

#include "stand_in.h"

// Handles, which only have to be different from each other.

static void *new_handle(void) {
    static long last_handle = 0x1000;
    return (void *)__sync_add_and_fetch(&last_handle, 64);
}

#define GIVES_A_HANDLE(function)   \
    int function(void **handle) {  \
        *handle = new_handle();    \
        return SUCCESS;            \
    }

GIVES_A_HANDLE(cudaStreamCreate)
GIVES_A_HANDLE(cudaStreamCreateWithFlags)
GIVES_A_HANDLE(cudaStreamCreateWithPriority)
GIVES_A_HANDLE(cudaEventCreate)
GIVES_A_HANDLE(cudaEventCreateWithFlags)
GIVES_A_HANDLE(cudaIpcOpenEventHandle)
GIVES_A_HANDLE(cudaGraphInstantiate)
GIVES_A_HANDLE(cudaGraphInstantiateWithFlags)
GIVES_A_HANDLE(cudaLibraryLoadData)
GIVES_A_HANDLE(cudaLibraryGetKernel)
GIVES_A_HANDLE(__cudaGetKernel)
GIVES_A_HANDLE(cuCtxGetCurrent)
GIVES_A_HANDLE(cuDevicePrimaryCtxRetain)
GIVES_A_HANDLE(cuModuleLoad)
GIVES_A_HANDLE(cuModuleLoadData)
GIVES_A_HANDLE(cuModuleLoadDataEx)
GIVES_A_HANDLE(cuModuleGetFunction)
GIVES_A_HANDLE(cuLibraryLoadData)
GIVES_A_HANDLE(cuLibraryGetKernel)
GIVES_A_HANDLE(cuKernelGetFunction)
GIVES_A_HANDLE(cublasCreate_v2)
GIVES_A_HANDLE(cublasLtCreate)
GIVES_A_HANDLE(cublasLtMatmulDescCreate)
GIVES_A_HANDLE(cublasLtMatrixLayoutCreate)
GIVES_A_HANDLE(cublasLtMatmulPreferenceCreate)

// Launches

#define COUNTS_AS(counter, function) \
    int function(void) {             \
        count(counter, 1);           \
        return SUCCESS;              \
    }

COUNTS_AS(KERNELS, cudaLaunchKernel)
COUNTS_AS(KERNELS, cudaLaunchKernelExC)
COUNTS_AS(KERNELS, __cudaLaunchKernel)
COUNTS_AS(KERNELS, cuLaunchKernel)
COUNTS_AS(KERNELS, cuLaunchKernelEx)
COUNTS_AS(GRAPH_LAUNCHES, cudaGraphLaunch)

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    function(argument);
    return SUCCESS;
}

// What libraries ask about a kernel before they launch it. The answers are those of a modest kernel.

#define THREADS_PER_BLOCK 1024
#define REGISTERS 32

int cudaFuncGetAttributes(struct cudaFuncAttributes *kernel) {
    memset(kernel, 0, sizeof *kernel);
    kernel->maxThreadsPerBlock = THREADS_PER_BLOCK;
    kernel->numRegs = REGISTERS;
    kernel->maxDynamicSharedSizeBytes = 48 * 1024;
    kernel->binaryVersion = compute_capability() == 89 ? 86 : compute_capability();  // torch has no build for 8.9.
    kernel->ptxVersion = kernel->binaryVersion;
    return SUCCESS;
}

enum { MAX_THREADS_ATTRIBUTE = 0, REGISTERS_ATTRIBUTE = 4 };

int cuFuncGetAttribute(int *value, int attribute) {
    *value = 0;
    if (attribute == MAX_THREADS_ATTRIBUTE) {
        *value = THREADS_PER_BLOCK;
    } else if (attribute == REGISTERS_ATTRIBUTE) {
        *value = REGISTERS;
    }
    return SUCCESS;
}

#define ANSWERS(answer, function) \
    int function(int *value) {    \
        *value = answer;          \
        return SUCCESS;           \
    }

ANSWERS(2, cudaOccupancyMaxActiveBlocksPerMultiprocessor)
ANSWERS(2, cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags)
ANSWERS(2, cuOccupancyMaxActiveBlocksPerMultiprocessor)
ANSWERS(64, cuOccupancyMaxActiveClusters)

int cublasLtMatmulAlgoGetHeuristic(
    void *library, void *product, void *a, void *b, void *c, void *d, void *preference, int wanted, void *algorithms,
    int *found
) {
    *found = 1;
    return SUCCESS;
}

// Streams and events

int cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    *highest = -3;
    return SUCCESS;
}

int cudaStreamGetPriority(void *stream, int *priority) {
    *priority = 0;
    return SUCCESS;
}

// Autotuners repeat a kernel until some time has passed, so a long time makes them brief.
int cudaEventElapsedTime(float *milliseconds) {
    *milliseconds = 50;
    return SUCCESS;
}

// Graphs

static __thread void *captured_graph;

bool is_capturing(void) { return captured_graph != NULL; }

int cudaStreamBeginCapture(void) {
    captured_graph = new_handle();
    return SUCCESS;
}

int cudaStreamEndCapture(void *stream, void **graph) {
    *graph = captured_graph;
    captured_graph = NULL;
    return SUCCESS;
}

int cudaStreamIsCapturing(void *stream, int *status) {
    *status = is_capturing() ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return SUCCESS;
}

int cudaStreamGetCaptureInfo(
    void *stream, int *status, long *id, void **graph, void *dependencies, void *edges, size_t *dependency_count
) {
    if (id) {
        *id = (long)captured_graph;
    }
    if (graph) {
        *graph = captured_graph;
    }
    if (dependency_count) {
        *dependency_count = 0;
    }
    return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void *graph, void *nodes, size_t *node_count) {
    *node_count = 1;  // torch warns of an empty graph.
    return SUCCESS;
}

// Errors

static __thread int last_failure;

int failure(int status) {
    last_failure = status;
    return status;
}

int cudaGetLastError(void) {
    int status = last_failure;
    last_failure = SUCCESS;
    return status;
}

const char *cudaGetErrorString(int status) {
    static __thread char text[64];
    snprintf(text, sizeof text, "the stand-in GPU's status %d", status);
    return status == OUT_OF_MEMORY ? "out of memory" : text;
}

const char *cudaGetErrorName(int status) { return cudaGetErrorString(status); }
const char *nvmlErrorString(int status) { return cudaGetErrorString(status); }

int cuGetErrorString(int status, const char **text) {
    *text = cudaGetErrorString(status);
    return SUCCESS;
}

int cuGetErrorName(int status, const char **text) { return cuGetErrorString(status, text); }

// Looking up the driver's functions by name

static int succeed(void) { return SUCCESS; }

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    char second_version[256];
    snprintf(second_version, sizeof second_version, "%s_v2", name);
    *function = dlsym(RTLD_DEFAULT, second_version);
    if (*function == NULL) {
        *function = dlsym(RTLD_DEFAULT, name);
    }
    if (*function == NULL) {
        *function = succeed;
    }
    if (status) {
        *status = SUCCESS;
    }
    return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags, int *status) {
    return cuGetProcAddress_v2(name, function, version, flags, status);
}

// A library with its own copy of the runtime, such as cuDNN, needs the driver's private tables, and so cannot run.
int cuGetExportTable(void) { return NOT_SUPPORTED; }
