// Virtual time. The device's engines take the durations that the test set, and a host that waits skips ahead.
#include <time.h>

#include "card.h"

namespace {

// A real host blocks when about this many tasks are pending.
constexpr int QUEUE_DEPTH = 1024;

int pauses;
double paused_at, clock_offset;
double engine_idle_at[ENGINES];
double task_ends[QUEUE_DEPTH];
uint64_t tasks_scheduled;

double real_seconds() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

}  // namespace

EXPORT double mock_card_now() {
    Lock lock;
    return (pauses ? paused_at : real_seconds()) + clock_offset;
}

EXPORT void mock_card_pause_clock() {
    Lock lock;
    if (!pauses++) paused_at = real_seconds();
}

EXPORT void mock_card_resume_clock() {
    Lock lock;
    if (!--pauses) clock_offset -= real_seconds() - paused_at;
}

void wait_until(double time) {
    Lock lock;
    clock_offset += std::max(0.0, time - mock_card_now());
}

double schedule(Engine engine, double earliest, double seconds) {
    if (seconds == 0) return earliest;
    Lock lock;
    double& end = task_ends[tasks_scheduled++ % QUEUE_DEPTH];
    wait_until(end);
    end = std::max({mock_card_now(), earliest, engine_idle_at[engine]}) + seconds;
    return engine_idle_at[engine] = end;
}

double device_idle_at() { return *std::max_element(engine_idle_at, engine_idle_at + ENGINES); }
