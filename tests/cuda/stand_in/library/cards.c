// The cards, as CUDA and NVML describe them. `machine.py` sets the environment variables that are read here.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

#define CUDA_13 13000

static long setting(const char *name) { return getenv(name) ? atol(getenv(name)) : 0; }
static int card_count(void) { return setting("STAND_IN_CARDS"); }
static const char *card_name(void) { return getenv("STAND_IN_CARD_NAME"); }
long card_bytes(void) { return setting("STAND_IN_CARD_MIB") * MIB; }
int compute_capability(void) { return setting("STAND_IN_CAPABILITY"); }

// Like the real driver, this reads CUDA_VISIBLE_DEVICES once, and so misses any later change to it.
static int visible_cards[MAX_CARDS];
static int visible_count;
static pthread_once_t has_read_visible_cards = PTHREAD_ONCE_INIT;

static void read_visible_cards(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (list == NULL) {
        list = "0,1,2,3,4,5,6,7";
    }
    int card, length;
    while (visible_count < MAX_CARDS && sscanf(list, "%d%n", &card, &length) == 1 && card < card_count()) {
        visible_cards[visible_count++] = card;
        list += length;
        if (*list == ',') {
            list++;
        }
    }
}

static int device_count(void) {
    pthread_once(&has_read_visible_cards, read_visible_cards);
    return visible_count;
}

int card_of(int device) {
    if (device >= device_count()) {
        fprintf(stderr, "The stand-in was asked for device %d, and this process sees %d.\n", device, visible_count);
        abort();
    }
    return visible_cards[device];
}

static __thread int device_of_thread;
int current_device(void) { return device_of_thread; }

static int attribute_value(CUdevice_attribute attribute) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        return compute_capability() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        return compute_capability() % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        return setting("STAND_IN_MULTIPROCESSORS");
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        return setting("STAND_IN_SHARED_MEMORY_KIB") * 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
        return (setting("STAND_IN_SHARED_MEMORY_KIB") + 1) * 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
        return 48 * 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
        return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
        return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
        return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
        return 65535;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
        return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
        return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
        return compute_capability() == 89 ? 1536 : 2048;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
        return 1;
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
        return compute_capability() >= 90;
    // The last four only feed estimates of speed, so every card has an H100's.
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
        return 1980000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
        return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
        return 5120;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
        return 50 * MIB;
    default:
        return 0;
    }
}

// CUDA's runtime

cudaError_t cudaGetDeviceCount(int *devices) {
    *devices = device_count();
    return *devices ? SUCCESS : NO_DEVICE;
}

cudaError_t cudaGetDevice(int *device) {
    *device = device_of_thread;
    return SUCCESS;
}

cudaError_t cudaSetDevice(int device) {
    if (device >= device_count()) {
        return failure(INVALID_DEVICE);
    }
    device_of_thread = device;
    make_context(card_of(device));
    return SUCCESS;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    *value = attribute_value((CUdevice_attribute)attribute);  // The runtime and the driver number them alike.
    return SUCCESS;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
    memset(card, 0, sizeof *card);
    strcpy(card->name, card_name());
    card->uuid.bytes[15] = card_of(device);
    card->pciBusID = card_of(device);
    card->totalGlobalMem = card_bytes();
    card->major = attribute_value(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    card->minor = attribute_value(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    card->multiProcessorCount = attribute_value(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    card->warpSize = attribute_value(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
    card->maxThreadsPerBlock = attribute_value(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    card->maxThreadsPerMultiProcessor = attribute_value(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
    card->maxBlocksPerMultiProcessor = attribute_value(CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR);
    card->sharedMemPerBlock = attribute_value(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
    card->sharedMemPerBlockOptin = attribute_value(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    card->sharedMemPerMultiprocessor = attribute_value(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
    card->regsPerBlock = attribute_value(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK);
    card->regsPerMultiprocessor = attribute_value(CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR);
    card->l2CacheSize = attribute_value(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
    card->memoryBusWidth = attribute_value(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
    card->unifiedAddressing = attribute_value(CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING);
    card->cooperativeLaunch = attribute_value(CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH);
    for (int axis = 0; axis < 3; axis++) {
        card->maxThreadsDim[axis] = attribute_value(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X + axis);
        card->maxGridSize[axis] = attribute_value(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X + axis);
    }
    return SUCCESS;
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int device) {
    snprintf(text, length, "0000:%02x:00.0", card_of(device));
    return SUCCESS;
}

cudaError_t cudaDeviceCanAccessPeer(int *can_access, int device, int peer) {
    *can_access = 0;  // vLLM then sums over its workers with NCCL, and not with its own peer-to-peer kernel.
    return SUCCESS;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDA_13;
    return SUCCESS;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

// CUDA's driver

CUresult cuDriverGetVersion(int *version) { return (CUresult)cudaDriverGetVersion(version); }
CUresult cuDeviceGetCount(int *devices) { return (CUresult)cudaGetDeviceCount(devices); }
CUresult cuCtxGetDevice(CUdevice *device) { return (CUresult)cudaGetDevice(device); }

CUresult cuDeviceGet(CUdevice *device, int number) {
    *device = number;
    return SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute_value(attribute);
    return SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = has_context(card_of(device));
    return SUCCESS;
}

// NVML, which ignores CUDA_VISIBLE_DEVICES. A card's handle is its number plus one, so that none is null.

int nvmlSystemGetCudaDriverVersion(int *version) { return cudaDriverGetVersion(version); }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cudaDriverGetVersion(version); }

int nvmlDeviceGetCount_v2(int *cards) {
    *cards = card_count();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(int card, long *handle) {
    *handle = card + 1;
    return SUCCESS;
}

int nvmlDeviceGetIndex(long handle, int *card) {
    *card = handle - 1;
    return SUCCESS;
}

int nvmlDeviceGetName(long handle, char *name, unsigned length) {
    snprintf(name, length, "%s", card_name());
    return SUCCESS;
}

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned length) {
    snprintf(uuid, length, "GPU-00000000-0000-0000-0000-%012lx", handle - 1);
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(long handle, int *major, int *minor) {
    *major = compute_capability() / 10;
    *minor = compute_capability() % 10;
    return SUCCESS;
}

typedef struct {
    long total, free, used;
} NvmlMemory;

int nvmlDeviceGetMemoryInfo(long handle, NvmlMemory *memory) {
    memory->total = card_bytes();
    memory->used = bytes_in_use(handle - 1);
    memory->free = memory->total - memory->used;
    return SUCCESS;
}
