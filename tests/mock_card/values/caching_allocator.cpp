// Tells the driver what torch's caching allocator frees, which that allocator keeps to itself.
#include <c10/cuda/CUDACachingAllocator.h>

#include "values.h"

namespace {

void track_frees() {
    namespace allocator = c10::cuda::CUDACachingAllocator;
    if (allocator::name() != "native") return;
    allocator::attachAllocatorTraceTracker([](const auto& entry) {
        if (entry.action_ == entry.FREE_REQUESTED) mock_card_note_free(entry.addr_, entry.size_);
    });
}

}  // namespace

// A tracker can be attached only once CUDA is in use.
EXPORT void mock_card_watch_caching_allocator() { mock_card_on_first_workspace(track_frees); }
