// What the driver's files share. Work is computed at once, in call order, and only its time is queued.
#pragma once
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "exports.h"

using Address = uint64_t;
// The driver's codes have the runtime's numbers.
using Error = cudaError_t;
using Work = std::function<Error()>;

// A global that is never destroyed, since torch still calls the card while the process exits.
#define IMMORTAL(name, ...) __VA_ARGS__& name = *new __VA_ARGS__
#define RETURN_IF_ERROR(call) \
    if (Error error = (call)) return error

// ---- state.cpp: the file that the card's processes share with the test. state.py has the same layout.

enum Counter {
    ATEN_LAUNCHES, TRITON_LAUNCHES, LIBRARY_LAUNCHES, COPIES, UPLOADED_BYTES, SYNCS, ALLOCATIONS, MAPS, UNMAPS,
    CAPTURES, GRAPH_LAUNCHES, GRAPH_NODES, GRAPHS_DESTROYED, COUNTERS
};

struct Process {
    int64_t pid, used_bytes, graph_pool_bytes, counts[COUNTERS];
};

constexpr int MOST_PROCESSES = 4096;

struct Shared {
    int64_t total_bytes, foreign_bytes, has_values;
    double kernel_seconds, library_seconds, link_seconds_per_byte;
    int64_t process_count;
    Process processes[MOST_PROCESSES];
};

Shared& shared();
Process& this_process();
void count(Counter counter, int64_t amount = 1);
int64_t free_bytes();
// Takes memory from the card if it has that much.
Error charge(int64_t bytes);
void refund(int64_t bytes);

// ---- violations.cpp

// Guards all of this process's state. Python is never called under it, since another thread may hold the GIL.
struct Lock {
    Lock();
    ~Lock();
};

Error violation(const std::string& rule, Error error = cudaSuccess);

// ---- device.cpp

extern thread_local CUcontext current_context;
inline CUresult driver_result(Error error) { return CUresult(error); }
// Keeps an error for cudaGetLastError.
Error runtime_result(int error);
// As each call of the runtime does, makes the primary context current.
Error use_context();

// ---- clock.cpp

enum Engine { COMPUTE, UPLOAD, DOWNLOAD, ENGINES };

// When a task that can start at `earliest` will have ended.
double schedule(Engine engine, double earliest, double seconds);
double device_idle_at();
void wait_until(double time);

// ---- workspaces.cpp

struct Workspace {
    uint64_t first_capture_id;
    bool is_freed = false;
};

// ---- graphs.cpp

struct Graph {
    uint64_t id;
    cudaStreamCaptureMode mode;
    pthread_t thread;
    CUstream origin;
    // For each stream of the capture, whether it has work after its last event.
    std::map<CUstream, bool> has_loose_work;
    bool is_invalidated = false;

    std::vector<Work> work;
    int64_t nodes = 0;
    double seconds = 0;
    std::set<std::shared_ptr<Workspace>> workspaces;
    std::set<Address> allocations;
    // Those that the graph has freed, by size, and may allocate again.
    std::multimap<uint64_t, Address> reusable;
    int64_t live_bytes = 0, peak_bytes = 0;
    // The graph and each of its instances.
    int references = 1;
};

Graph* running_capture(uint64_t id);
Graph* any_running_capture();
Error invalidate(Graph* capture, const std::string& rule, Error error = cudaErrorStreamCaptureUnsupported);
// For calls that CUDA prohibits while this thread captures, or any thread in the global mode.
Error refuse_in_capture(const char* call);

void use_workspace(CUstream stream, Address address);
Error check_workspaces(const Graph& graph);

// ---- streams.cpp

struct CUstream_st {
    int priority = 0;
    Graph* capture = nullptr;
    double idle_at = 0;
};

struct Task {
    Counter counter;
    Engine engine;
    double seconds;
    Work work;
};

bool is_default_stream(CUstream stream);
CUstream_st& stream_state(CUstream stream);
inline Graph* capture_of(CUstream stream) { return stream_state(stream).capture; }
// Runs the task, or adds it to the stream's capture.
Error enqueue(CUstream stream, Task task);

// ---- address_space.cpp

Address new_range(uint64_t bytes);
void drop_range(Address address);
// The size of the range that starts there, or 0.
uint64_t range_bytes(Address address);
uint64_t rounded(uint64_t bytes);
// Fills memory with NaN, so that a read of what was never written shows.
void poison(Address address, uint64_t bytes);

// ---- graph_memory.cpp

Error allocate_in_capture(Graph& capture, Address* address, uint64_t bytes);
bool is_graph_memory(Address address);
Error free_graph_memory(Address address, CUstream stream);
Error back_graph_memory(const Graph& graph);
void release_graph_memory(const Graph& graph);

// ---- host_memory.cpp

bool is_pinned(const void* pointer);

// ---- launches.cpp

Error launch(CUstream stream, Counter kind);
