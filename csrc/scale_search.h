// Chooses the scale of each group of 32 weights. It is compiled once, for the baseline, so that every CPU packs the
// same bytes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tilefill {

// weight ~ scale * (code - 2^(bits - 1)) + minimum. Minimises the squared error, each input weighted by its
// importance. Scales and minimums come out exactly representable in half precision; minimums may be null.
void search_scales(const float* weights, size_t outputs, size_t inputs, const float* importance, int bits,
                   uint8_t* codes, float* scales, float* minimums);

}  // namespace tilefill
