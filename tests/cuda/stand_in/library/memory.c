// A card's memory, and pinned host memory.
//
// Both are address space of this process that nothing backs until it is written. Only small copies move their data, so
// a model of any size costs the machine next to nothing, while lengths, indices and flags survive a trip to the card.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "stand_in.h"

#define LARGEST_REAL_COPY MIB
#define GRANULARITY (2 * MIB)
#define PAGE 4096
#define ARENA_BYTES (16L << 40)
#define UNBACKED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

// No address is used twice, so any use of freed memory is a segmentation fault.
typedef struct {
    char *start;
    long used_bytes;
} Arena;

static Arena on_cards, pinned;
static pthread_once_t has_arenas = PTHREAD_ONCE_INIT;

typedef enum { ALLOCATED, RESERVED, IMPORTED, PINNED } Kind;

// It lies in the page before its region.
typedef struct {
    size_t bytes;
    Kind kind;
    int card;
} Header;

static size_t rounded_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

static char *reserve_arena(void) {
    char *start = mmap(NULL, ARENA_BYTES, PROT_NONE, UNBACKED, -1, 0);
    if (start == MAP_FAILED) {
        perror("The stand-in cannot reserve its address space");
        abort();
    }
    madvise(start, ARENA_BYTES, MADV_NOHUGEPAGE);  // A write of a few bytes would otherwise cost 2 MB.
    return (char *)rounded_up((size_t)start, GRANULARITY);
}

static void reserve_arenas(void) {
    on_cards.start = reserve_arena();
    pinned.start = reserve_arena();
}

static bool contains(Arena *arena, const void *address) {
    return (char *)address >= arena->start && (char *)address < arena->start + arena->used_bytes;
}

static Header *header_of(void *region) { return (Header *)((char *)region - PAGE); }

static void *new_region(Kind kind, size_t bytes, int card) {
    pthread_once(&has_arenas, reserve_arenas);
    Arena *arena = kind == PINNED ? &pinned : &on_cards;
    long offset = __sync_fetch_and_add(&arena->used_bytes, GRANULARITY + rounded_up(bytes, GRANULARITY));
    char *region = arena->start + offset + GRANULARITY;
    size_t usable_bytes = kind == RESERVED ? 0 : bytes;
    if (offset + bytes > ARENA_BYTES / 2 || mprotect(header_of(region), PAGE + usable_bytes, PROT_READ | PROT_WRITE)) {
        perror("The stand-in has run out of address space");
        abort();
    }
    *header_of(region) = (Header){bytes, kind, card};
    return region;
}

static void unmap(void *start, size_t bytes) {
    madvise(start, bytes, MADV_DONTNEED);
    mprotect(start, bytes, PROT_NONE);
}

static int free_region(void *region) {
    if (region == NULL) {
        return SUCCESS;
    }
    Header header = *header_of(region);
    if (header.kind == ALLOCATED) {
        give_back_bytes(header.card, header.bytes);
    }
    unmap(header_of(region), PAGE + header.bytes);
    return SUCCESS;
}

// `fresh_tensors.cpp` calls this for each new tensor. Whole pages are dropped, and then read as zeros.
void stand_in_zero(char *start, size_t bytes) {
    if (bytes < 16 * PAGE) {
        memset(start, 0, bytes);
        return;
    }
    char *first_page = (char *)rounded_up((size_t)start, PAGE);
    char *end_of_pages = (char *)((size_t)(start + bytes) / PAGE * PAGE);
    memset(start, 0, first_page - start);
    madvise(first_page, end_of_pages - first_page, MADV_DONTNEED);
    memset(end_of_pages, 0, start + bytes - end_of_pages);
}

// A large copy moves nothing, but it still faults if its memory is gone, as a sleeping engine's is.
static void touch_if_on_card(const void *address) {
    if (contains(&on_cards, address)) {
        (void)*(volatile const char *)address;
    }
}

void copy_bytes(void *destination, const void *source, size_t bytes) {
    if (bytes == 0 || is_capturing()) {
        return;
    }
    if (bytes <= LARGEST_REAL_COPY) {
        memmove(destination, source, bytes);
    }
    touch_if_on_card(source);
    touch_if_on_card(destination);
}

// Ordinary allocations

cudaError_t cudaMalloc(void **region, size_t bytes) {
    int card = card_of(current_device());
    if (!take_bytes(card, bytes)) {
        return failure(OUT_OF_MEMORY);
    }
    *region = new_region(ALLOCATED, bytes, card);
    return SUCCESS;
}

cudaError_t cudaHostAlloc(void **region, size_t bytes, unsigned flags) {
    *region = new_region(PINNED, bytes, 0);
    return SUCCESS;
}

cudaError_t cudaMallocHost(void **region, size_t bytes) { return cudaHostAlloc(region, bytes, 0); }
cudaError_t cudaFree(void *region) { return free_region(region); }
cudaError_t cudaFreeHost(void *region) { return free_region(region); }

cudaError_t cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) {
    *on_device = on_host;
    return SUCCESS;
}

cudaError_t cudaGetSymbolAddress(void **address, const void *symbol) {
    *address = new_region(IMPORTED, MIB, 0);
    return SUCCESS;
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    int card = card_of(current_device());
    make_context(card);
    *total_bytes = card_bytes();
    *free_bytes = card_bytes() - bytes_in_use(card);
    return SUCCESS;
}

// Copies

cudaError_t cudaMemcpy(void *destination, const void *source, size_t bytes, enum cudaMemcpyKind direction) {
    if (contains(&on_cards, source) && !contains(&on_cards, destination)) {
        count(COPIED_TO_HOST_BYTES, bytes);
    }
    copy_bytes(destination, source, bytes);
    return SUCCESS;
}

cudaError_t cudaMemcpyAsync(
    void *destination, const void *source, size_t bytes, enum cudaMemcpyKind direction, cudaStream_t stream
) {
    return cudaMemcpy(destination, source, bytes, direction);
}

cudaError_t cudaMemset(void *start, int value, size_t bytes) {
    if (bytes <= LARGEST_REAL_COPY) {
        memset(start, value, bytes);
    }
    return SUCCESS;
}

cudaError_t cudaMemsetAsync(void *start, int value, size_t bytes, cudaStream_t stream) {
    return cudaMemset(start, value, bytes);
}

// What a pointer is. Triton asks for each argument of a kernel, and refuses one in ordinary host memory.

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *address) {
    memset(found, 0, sizeof *found);
    if (contains(&on_cards, address)) {
        found->type = cudaMemoryTypeDevice;
    } else if (contains(&pinned, address)) {
        found->type = cudaMemoryTypeHost;
    }
    found->device = current_device();
    found->devicePointer = (void *)address;
    return SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    bool is_on_card = contains(&on_cards, (void *)address);
    if (!is_on_card && !contains(&pinned, (void *)address)) {
        return INVALID_VALUE;
    }
    if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
        *(CUdeviceptr *)value = address;
    } else if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        *(int *)value = is_on_card ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    } else {
        *(int *)value = current_device();
    }
    return SUCCESS;
}

// Virtual memory, on which torch's expandable segments and vLLM's sleep are built.
// A handle is its size plus its card, which can be told apart as every size is a multiple of the granularity.

CUresult cuMemGetAllocationGranularity(
    size_t *bytes, const CUmemAllocationProp *properties, CUmemAllocationGranularity_flags flags
) {
    *bytes = GRANULARITY;
    return SUCCESS;
}

CUresult cuMemAddressReserve(
    CUdeviceptr *region, size_t bytes, size_t alignment, CUdeviceptr wanted, unsigned long long flags
) {
    *region = (CUdeviceptr)new_region(RESERVED, bytes, 0);
    return SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr region, size_t bytes) { return free_region((void *)region); }

CUresult cuMemCreate(
    CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *properties, unsigned long long flags
) {
    int card = card_of(properties->location.id);
    if (bytes % GRANULARITY) {
        return INVALID_VALUE;
    }
    if (!take_bytes(card, bytes)) {
        return OUT_OF_MEMORY;
    }
    *handle = bytes + card;
    return SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    int card = handle % GRANULARITY;
    give_back_bytes(card, handle - card);
    return SUCCESS;
}

CUresult cuMemMap(
    CUdeviceptr start, size_t bytes, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags
) {
    return mprotect((void *)start, bytes, PROT_READ | PROT_WRITE) ? INVALID_VALUE : SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) {
    unmap((void *)start, bytes);
    return SUCCESS;
}

// Sharing this kind of memory takes the system call pidfd_getfd, which many containers forbid. So does the stand-in.
CUresult cuMemExportToShareableHandle(
    void *shared, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags
) {
    return NOT_PERMITTED;
}

// IPC. Only another process on the same card can open a handle. It gets a region of that size, without the data.

typedef struct {
    size_t bytes;
    int pid;
    int card;
} Shared;

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *region) {
    Header *header = header_of(region);
    if (header->kind != ALLOCATED) {
        return failure(INVALID_VALUE);
    }
    Shared shared = {header->bytes, getpid(), header->card};
    memset(handle, 0, sizeof *handle);
    memcpy(handle, &shared, sizeof shared);
    return SUCCESS;
}

cudaError_t cudaIpcOpenMemHandle(void **region, cudaIpcMemHandle_t handle, unsigned flags) {
    Shared shared;
    memcpy(&shared, &handle, sizeof shared);
    if (shared.pid == getpid() || shared.card != card_of(current_device())) {
        return failure(INVALID_CONTEXT);
    }
    count(IPC_BYTES, shared.bytes);
    *region = new_region(IMPORTED, shared.bytes, shared.card);
    return SUCCESS;
}

cudaError_t cudaIpcCloseMemHandle(void *region) { return free_region(region); }
