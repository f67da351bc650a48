#include "attention.h"
#include "convolution.h"
#include "int8_linear.h"
#include "linear.h"
#include "steps.h"
#include "winograd.h"

// A kernel as an entry point, whose words are its workspace, its threads and its struct.
#define STEP(kernel, Problem)                                                                           \
  KILN_ENTRY kernel##_step(const int64_t* words) {                                                      \
    kernel(*reinterpret_cast<const Problem*>(words + 2), reinterpret_cast<float*>(words[0]), words[1]); \
    return nullptr;                                                                                     \
  }

STEP(kiln_attention, Attention)
STEP(kiln_convolution, Convolution)
STEP(kiln_int8_linear, Linear)
STEP(kiln_linear, Linear)
STEP(kiln_winograd, Convolution)
