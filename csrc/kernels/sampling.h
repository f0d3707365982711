// Reductions over a run of logits, made while the run is still in the first-level cache.
#pragma once

#include "vector.h"

namespace tilefill {
namespace {

Summary summarize(const float* logits, int count, float scale) {
  Floats best = splat(kLowest), second = best;
  for (int i = 0; i < count; i += kLanes) {
    const Floats z = load<Floats>(logits + i);
    second = maximum(second, minimum(best, z));
    best = maximum(best, z);
  }
  const float peak = max_of(best);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (best[lane] != peak) continue;
    best[lane] = kLowest;
    break;
  }
  Floats sums{}, moments{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats gap = maximum(splat(-100.0f), (load<Floats>(logits + i) - peak) * scale);
    const Floats weights = exp2_by_table(gap * kLog2E);
    sums += weights;
    moments = fma(gap, weights, moments);
  }
  return {peak * scale, max_of(maximum(best, second)) * scale, sum_of(sums), sum_of(moments)};
}

// With noise -log(-log(1 - u)), a token beats the bar if exp(z - bar) > -log(1 - u), which is at least u.
// That test needs no logarithm, and few tokens pass it.
int contenders(const float* logits, int count, float scale, float bar, uint64_t key, int first_token, int* out) {
  const float lowered = bar - 0.01f - __builtin_fabsf(bar) * 1e-5f;
  int found = 0;
  for (int i = 0; i < count; i += kLanes) {
    const Floats lead = minimum((load<Floats>(logits + i) * scale - lowered) * kLog2E, splat(1.0f));
    const Floats odds = exp2_by_table(lead);
    const Words bits = noise_bits(key, Words(lane_numbers() + (first_token + i)));
    const Floats uniform = to_floats(Ints(bits >> 1)) * 0x1p-31f;
    if (!any_above(odds, uniform)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (odds[lane] > uniform[lane]) out[found++] = i + lane;
    }
  }
  return found;
}

}  // namespace
}  // namespace tilefill
