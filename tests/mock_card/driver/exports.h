// What the driver offers the other two parts of the mock: the `values` library, and Python through ctypes.
#pragma once
#include <cstdint>

// noipa keeps each function whole and every call to it real, which comfy-aimdo's hooks depend on.
#define EXPORT extern "C" __attribute__((noipa, visibility("default")))

// The host can never read a device address. Its bytes lie HOST_OFFSET higher.
constexpr uint64_t FIRST_ADDRESS = 0x200000000000, HOST_OFFSET = 1ull << 41;

inline bool is_on_card(const void* pointer) { return uint64_t(pointer) - FIRST_ADDRESS < HOST_OFFSET; }
inline char* host_bytes(const void* pointer) { return (char*)pointer + (is_on_card(pointer) ? HOST_OFFSET : 0); }

// Seconds on the host's clock, which leaves out the computing of values and jumps ahead when the host waits.
EXPORT double mock_card_now();
EXPORT void mock_card_pause_clock();
EXPORT void mock_card_resume_clock();

EXPORT int mock_card_has_values();
EXPORT void mock_card_violation(const char* rule);

// The end of the live memory that holds the address, or 0.
EXPORT uint64_t mock_card_end_of_allocation(uint64_t address);

EXPORT int mock_card_is_capturing(void* stream);
// Adds work to the stream's capture. Each replay calls `run`, which gives a CUDA error code. `drop` may be null.
EXPORT void mock_card_capture_work(void* stream, int (*run)(void*), void* argument, void (*drop)(void*));

// torch's caching allocator frees without telling the driver. `watch` is called once, when that begins to matter.
EXPORT void mock_card_on_first_workspace(void (*watch)());
EXPORT void mock_card_note_free(uint64_t address, uint64_t bytes);

struct ClockPause {
    ClockPause() { mock_card_pause_clock(); }
    ~ClockPause() { mock_card_resume_clock(); }
};
