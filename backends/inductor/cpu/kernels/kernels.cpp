#include "attention.h"
#include "convolution.h"
#include "linear.h"
#include "winograd.h"
