// The ledger: what each process holds on each card, and what it has asked the cards to do.
//
// It is a file that all processes map, so a card fills up as a real one does. `ledger.py` makes it and reads it, and
// repeats the layout below.
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "stand_in.h"

#define MAX_PROCESSES 512
#define CONTEXT_BYTES (600 * MIB)  // An allowance. A real context's size depends on the card and on its kernels.

typedef struct {
    long pid;
    char role[64];
    long held_bytes[MAX_CARDS];
    long peak_bytes[MAX_CARDS];
    long counters[COUNTERS];
} Account;

typedef struct {
    long account_count;
    long peak_bytes[MAX_CARDS];
    Account accounts[MAX_PROCESSES];
} Ledger;

static Ledger *ledger;
static Account *account;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void forget_account(void) {
    account = NULL;
    pthread_mutex_init(&lock, NULL);
}

__attribute__((constructor)) static void map_ledger(void) {
    const char *path = getenv("STAND_IN_LEDGER");
    if (path == NULL) {
        return;  // This is pytest's own process, which has no cards.
    }
    int file = open(path, O_RDWR | O_CLOEXEC);
    ledger = mmap(NULL, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (ledger == MAP_FAILED) {
        perror("The stand-in cannot map its ledger");
        abort();
    }
    close(file);
    pthread_atfork(NULL, NULL, forget_account);
}

// A process gets its account when it first uses a card.
static Account *own_account(void) {
    pthread_mutex_lock(&lock);
    if (account == NULL) {
        long place = __sync_fetch_and_add(&ledger->account_count, 1);
        if (place >= MAX_PROCESSES) {
            fprintf(stderr, "The stand-in's ledger is full.\n");
            abort();
        }
        account = &ledger->accounts[place];
        account->pid = getpid();
    }
    pthread_mutex_unlock(&lock);
    return account;
}

static void raise_peak(long *peak, long value) {
    long seen = *peak;
    while (seen < value && !__sync_bool_compare_and_swap(peak, seen, value)) {
        seen = *peak;
    }
}

static void add_to_held(int card, long bytes) {
    Account *own = own_account();
    const char *role = getenv("STAND_IN_ROLE");  // Ray Train makes a worker's context before the worker knows this.
    snprintf(own->role, sizeof own->role, "%s", role ? role : "");
    long held = __sync_add_and_fetch(&own->held_bytes[card], bytes);
    raise_peak(&own->peak_bytes[card], held);
    raise_peak(&ledger->peak_bytes[card], bytes_in_use(card));
}

void count(Counter counter, long amount) { __sync_fetch_and_add(&own_account()->counters[counter], amount); }

// A process that has ended holds nothing, however it ended.
long bytes_in_use(int card) {
    long total = 0;
    for (long place = 0; place < ledger->account_count; place++) {
        Account *other = &ledger->accounts[place];
        if (other->held_bytes[card] && kill(other->pid, 0) == 0) {
            total += other->held_bytes[card];
        }
    }
    return total;
}

bool has_context(int card) { return account != NULL && account->held_bytes[card] > 0; }

void make_context(int card) {
    if (!has_context(card)) {
        add_to_held(card, CONTEXT_BYTES);
    }
}

bool take_bytes(int card, long bytes) {
    make_context(card);
    if (bytes_in_use(card) + bytes > card_bytes()) {
        return false;
    }
    add_to_held(card, bytes);
    return true;
}

void give_back_bytes(int card, long bytes) { add_to_held(card, -bytes); }
