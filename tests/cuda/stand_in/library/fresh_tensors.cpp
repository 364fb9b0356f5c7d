// Fills each new CUDA tensor with zeros.
//
// A kernel that is skipped leaves its output as it was, and torch's allocator hands out memory that other tensors have
// used. Without this, a length or a flag that a kernel was to compute would be whatever lay there, and would differ
// from run to run. With it, every computed value is zero.
#include <c10/cuda/CUDACachingAllocator.h>

using c10::CachingDeviceAllocator::TraceEntry;

extern "C" void stand_in_zero(char *start, size_t bytes);

static void zero_if_new(const TraceEntry &event) {
    if (event.action_ == TraceEntry::ALLOC) {
        stand_in_zero(reinterpret_cast<char *>(event.addr_), event.size_);
    }
}

extern "C" void zero_fresh_tensors() { c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker(zero_if_new); }
