// Runs a table of calls, so that Python enters C once for a whole run of kernels. Each library has a copy.
#include <stdint.h>

#ifdef _WIN32
#define KILN_ENTRY extern "C" __declspec(dllexport) const char*
#else
#define KILN_ENTRY extern "C" __attribute__((visibility("default"))) const char*
#endif

// An entry point takes its arguments as words, each an address, an integer or a double. It returns null or an error.
typedef const char* (*KilnEntry)(const int64_t* words);

constexpr int KILN_MOST_WORDS = 1024;  // as in library.py

// A row of the table is an entry point, a count, and for each word an index into `addresses` and a number to add.
// `addresses[0]` is zero, and a null entry point ends the table.
KILN_ENTRY kiln_run_steps(const int64_t* table, const int64_t* addresses) {
  int64_t words[KILN_MOST_WORDS];
  while (const KilnEntry entry = reinterpret_cast<KilnEntry>(*table++)) {
    const int64_t count = *table++;
    for (int64_t word = 0; word < count; word++, table += 2) words[word] = addresses[table[0]] + table[1];
    if (const char* error = entry(words)) return error;
  }
  return nullptr;
}
