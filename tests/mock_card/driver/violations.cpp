// A broken rule goes to the card's `violations` file, and to stderr with Python's stack.
#include <unistd.h>

#include <mutex>

#include "card.h"

namespace {

IMMORTAL(card_mutex, std::recursive_mutex);
thread_local int lock_depth;
thread_local bool owes_stack;
void (*print_python_stack)();

}  // namespace

Lock::Lock() {
    card_mutex.lock();
    lock_depth++;
}

Lock::~Lock() {
    card_mutex.unlock();
    if (--lock_depth || !owes_stack) return;
    owes_stack = false;
    if (print_python_stack) print_python_stack();
}

Error violation(const std::string& rule, Error error) {
    Lock lock;
    fprintf(stderr, "Mock card violation in process %d: %s\n", getpid(), rule.c_str());
    if (FILE* file = fopen((std::string(getenv("MOCK_CARD")) + "/violations").c_str(), "a")) {
        fprintf(file, "%s\n", rule.c_str());
        fclose(file);
    }
    owes_stack = true;
    return error;
}

EXPORT void mock_card_violation(const char* rule) { violation(rule); }
EXPORT void mock_card_on_violation(void (*print_stack)()) { print_python_stack = print_stack; }

// For the stubs. Success with no effect would give wrong results in silence.
EXPORT int mock_card_not_modelled(const char* function) {
    return violation(std::string("the mock does not model ") + function, cudaErrorNotSupported);
}
