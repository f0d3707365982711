// Measures the limits that passes are judged against. Each call is one timed run.
#pragma once

#include <cstddef>

#include "kernels/kernels.h"

namespace tilefill {

// The best of `repeats` sweeps over a buffer of this size.
double read_bytes_per_second(const Kernels& kernels, int threads, size_t bytes, int repeats);
double multiply_adds_per_second(const Kernels& kernels, int threads);

}  // namespace tilefill
