// cuBLAS's scratch memory. torch keeps one for each stream, and a graph keeps only its address.
#include "card.h"

namespace {

IMMORTAL(workspaces, std::map<Address, std::shared_ptr<Workspace>>);
void (*watch_torchs_allocator)();

}  // namespace

void use_workspace(CUstream stream, Address address) {
    if (!address) return;
    if (auto watch = std::exchange(watch_torchs_allocator, nullptr)) watch();
    Lock lock;
    Graph* capture = capture_of(stream);
    std::shared_ptr<Workspace>& workspace = workspaces[address];
    if (!workspace) workspace.reset(new Workspace{capture ? capture->id : 0});
    // One that is first used in a capture was allocated there, and lasts as long as that graph.
    if (capture && capture->id != workspace->first_capture_id) capture->workspaces.insert(workspace);
}

Error check_workspaces(const Graph& graph) {
    for (auto& workspace : graph.workspaces) {
        if (!workspace->is_freed) continue;
        return violation("a graph writes to a freed cuBLAS workspace", cudaErrorIllegalAddress);
    }
    return cudaSuccess;
}

EXPORT void mock_card_on_first_workspace(void (*watch)()) { watch_torchs_allocator = watch; }

EXPORT void mock_card_note_free(Address address, uint64_t bytes) {
    Lock lock;
    auto freed = workspaces.lower_bound(address);
    for (; freed != workspaces.end() && freed->first < address + bytes; freed = workspaces.erase(freed)) {
        freed->second->is_freed = true;
    }
}
