// NCCL. Its traffic is counted, but no data passes between processes: each member gets back what it gave.
// So one process can play a single rank of a group of any size.
#include <fcntl.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "stand_in.h"

struct ncclComm {
    int rank;
    int size;
};

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    return getrandom(id, sizeof *id, 0) == sizeof *id ? ncclSuccess : ncclSystemError;
}

// Like the real NCCL, this refuses two members of a group on one card. A file beside the ledger marks each seat.
ncclResult_t ncclCommInitRank(ncclComm_t *group, int size, ncclUniqueId id, int rank) {
    unsigned long group_number;
    memcpy(&group_number, &id, sizeof group_number);
    char seat[4096];
    snprintf(seat, sizeof seat, "%s.seat-%lx-%d", getenv("STAND_IN_LEDGER"), group_number, card_of(current_device()));
    int file = open(seat, O_CREAT | O_EXCL | O_WRONLY, 0600);
    if (file < 0) {
        return ncclInvalidUsage;
    }
    close(file);
    *group = malloc(sizeof **group);
    **group = (struct ncclComm){rank, size};
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *group, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    return ncclCommInitRank(group, size, id, rank);
}

// The members would have to agree on the new group's size, and they cannot reach each other.
ncclResult_t ncclCommSplit(ncclComm_t group, int color, int key, ncclComm_t *part, ncclConfig_t *config) {
    return ncclInternalError;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t group, ncclResult_t *status) {
    *status = ncclSuccess;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t status) {
    return status == ncclInvalidUsage ? "Duplicate GPU detected" : "the stand-in's NCCL cannot do this";
}

const char *ncclGetLastError(ncclComm_t group) { return ""; }

static size_t bytes_of(size_t elements, ncclDataType_t type) {
    switch (type) {
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
        return 8 * elements;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
        return 4 * elements;
    case ncclFloat16:
    case ncclBfloat16:
        return 2 * elements;
    default:
        return elements;
    }
}

// Each collective counts as its whole tensor: an all-gather's output, and a reduce-scatter's input.

static ncclResult_t echo(const void *input, void *output, size_t bytes) {
    count(COLLECTIVE_BYTES, bytes);
    if (input && output) {
        copy_bytes(output, input, bytes);
    }
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(
    const void *input, void *output, size_t elements, ncclDataType_t type, ncclRedOp_t operation, ncclComm_t group,
    cudaStream_t stream
) {
    return echo(input, output, bytes_of(elements, type));
}

ncclResult_t ncclReduce(
    const void *input, void *output, size_t elements, ncclDataType_t type, ncclRedOp_t operation, int root,
    ncclComm_t group, cudaStream_t stream
) {
    return echo(input, output, bytes_of(elements, type));
}

ncclResult_t ncclBroadcast(
    const void *input, void *output, size_t elements, ncclDataType_t type, int root, ncclComm_t group,
    cudaStream_t stream
) {
    return echo(input, output, bytes_of(elements, type));
}

ncclResult_t ncclBcast(
    void *buffer, size_t elements, ncclDataType_t type, int root, ncclComm_t group, cudaStream_t stream
) {
    return echo(buffer, buffer, bytes_of(elements, type));
}

ncclResult_t ncclAlltoAll(
    const void *input, void *output, size_t elements, ncclDataType_t type, ncclComm_t group, cudaStream_t stream
) {
    return echo(input, output, group->size * bytes_of(elements, type));
}

ncclResult_t ncclSend(
    const void *input, size_t elements, ncclDataType_t type, int peer, ncclComm_t group, cudaStream_t stream
) {
    return echo(input, NULL, bytes_of(elements, type));
}

ncclResult_t ncclAllGather(
    const void *input, void *output, size_t elements, ncclDataType_t type, ncclComm_t group, cudaStream_t stream
) {
    size_t part_bytes = bytes_of(elements, type);
    for (int rank = 0; rank < group->size; rank++) {
        echo(input, (char *)output + rank * part_bytes, part_bytes);
    }
    return ncclSuccess;
}

ncclResult_t ncclReduceScatter(
    const void *input, void *output, size_t elements, ncclDataType_t type, ncclRedOp_t operation, ncclComm_t group,
    cudaStream_t stream
) {
    size_t part_bytes = bytes_of(elements, type);
    count(COLLECTIVE_BYTES, group->size * part_bytes);
    copy_bytes(output, (const char *)input + group->rank * part_bytes, part_bytes);
    return ncclSuccess;
}
