// What the parts of the stand-in share. `tests/cuda/stand_in/__init__.py` says what the stand-in is.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MIB (1L << 20)
#define MAX_CARDS 8

// The status codes that CUDA's runtime and its driver have in common.
#define SUCCESS 0
#define INVALID_VALUE 1
#define OUT_OF_MEMORY 2
#define NO_DEVICE 100
#define INVALID_DEVICE 101
#define INVALID_CONTEXT 201
#define NOT_PERMITTED 800
#define NOT_SUPPORTED 801

// cards.c. A "card" is a number on the machine, and a "device" is a place in CUDA_VISIBLE_DEVICES.
long card_bytes(void);
int compute_capability(void);
int card_of(int device);
int current_device(void);

// ledger.c. `ledger.py` lists the counters in the same order.
typedef enum { KERNELS, GRAPH_LAUNCHES, COLLECTIVE_BYTES, COPIED_TO_HOST_BYTES, IPC_BYTES, COUNTERS } Counter;
void count(Counter counter, long amount);
bool has_context(int card);
void make_context(int card);
bool take_bytes(int card, long bytes);
void give_back_bytes(int card, long bytes);
long bytes_in_use(int card);

// memory.c
void copy_bytes(void *destination, const void *source, size_t bytes);

// kernels.c
bool is_capturing(void);
int failure(int status);
