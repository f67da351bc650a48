// The card's settings, and each process's memory and counters, in a file that all of them map.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "card.h"

namespace {

constexpr int64_t CONTEXT_BYTES = 200 << 20;

[[noreturn]] void give_up(const char* reason) {
    fprintf(stderr, "Mock card: %s\n", reason);
    abort();
}

Shared* map_state() {
    const char* folder = getenv("MOCK_CARD");
    int file = folder ? open((std::string(folder) + "/state").c_str(), O_RDWR) : -1;
    struct stat status;
    if (file < 0 || fstat(file, &status)) give_up("MOCK_CARD names no card's folder");
    if (status.st_size != sizeof(Shared)) give_up("card.h and state.py disagree about the state's layout");
    void* mapped = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return static_cast<Shared*>(mapped);
}

Process* join_card() {
    int64_t row = __atomic_fetch_add(&shared().process_count, 1, __ATOMIC_SEQ_CST);
    if (row >= MOST_PROCESSES) give_up("too many processes have used this card");
    Process* process = &shared().processes[row];
    process->pid = getpid();
    process->used_bytes = CONTEXT_BYTES;
    return process;
}

int64_t unclaimed_bytes() {
    int64_t bytes = shared().total_bytes - shared().foreign_bytes;
    for (int row = 0; row < shared().process_count; row++) bytes -= shared().processes[row].used_bytes;
    return std::max<int64_t>(bytes, 0);
}

}  // namespace

Shared& shared() {
    static Shared* state = map_state();
    return *state;
}

Process& this_process() {
    static Process* process = join_card();
    return *process;
}

void count(Counter counter, int64_t amount) { this_process().counts[counter] += amount; }

int64_t free_bytes() {
    for (int row = 0; row < shared().process_count; row++) {
        Process& process = shared().processes[row];
        if (process.used_bytes && kill(process.pid, 0)) process.used_bytes = process.graph_pool_bytes = 0;
    }
    return unclaimed_bytes();
}

Error charge(int64_t bytes) {
    Process& process = this_process();
    // Looking for processes that have ended takes system calls, so it comes second.
    if (bytes > unclaimed_bytes() && bytes > free_bytes()) return cudaErrorMemoryAllocation;
    process.used_bytes += bytes;
    return cudaSuccess;
}

void refund(int64_t bytes) { this_process().used_bytes -= bytes; }

EXPORT int mock_card_has_values() { return shared().has_values; }
