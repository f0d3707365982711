#include "scale_search.h"

#include <algorithm>
#include <cmath>

#include "kernels/half.h"
#include "kernels/vector.h"

namespace tilefill {
namespace {

constexpr float kSmallestHalf = 0x1p-24f, kCoarseScale = 64 * kSmallestHalf;

struct Grid {
  float scale = 0, minimum = 0;
};

float round_to_half(float value) {
  return std::isnan(value) ? 0.0f : from_half<float>(uint32_t(to_half(std::clamp(value, -kLargestHalf, kLargestHalf))));
}

class Group {
 public:
  Group(const float* weights, const float* importance, int bits) : zero_(float(1 << (bits - 1))) {
    Floats lows = load<Floats>(weights), highs = lows, masses{}, totals{};
    for (int v = 0; v < kTileVectors; ++v) {
      x_[v] = load<Floats>(weights + v * kLanes);
      w_[v] = load<Floats>(importance + v * kLanes);
      lows = minimum(lows, x_[v]);
      highs = maximum(highs, x_[v]);
      masses += w_[v];
      totals += w_[v] * x_[v];
    }
    low_ = -max_of(-lows);
    high_ = max_of(highs);
    mass_ = sum_of(masses);
    total_ = sum_of(totals);
  }

  // Tries grids a little finer and coarser than the one that just spans the group. For each, it rounds, and then
  // solves for the best grid given those codes.
  Grid search(bool with_minimum, int tries) const {
    const float extreme = -low_ > high_ ? low_ : high_;
    Grid best{0, with_minimum ? low_ : 0};
    float best_gain = -INFINITY;
    const auto consider = [&](Grid trial) {
      Floats code_sums{}, squares{}, products{};
      const float inverse = inverse_of(trial);
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Floats codes = round(v, trial.minimum, inverse), weighted = w_[v] * codes;
        code_sums += weighted;
        squares += weighted * codes;
        products += weighted * x_[v];
      }
      const float mean_code = with_minimum ? sum_of(code_sums) / mass_ : 0.0f;
      const float spread = sum_of(squares) - mean_code * mean_code * mass_;
      const float covariance = sum_of(products) - mean_code * total_;
      if (!(spread > 0) || covariance * covariance / spread <= best_gain) return;
      best_gain = covariance * covariance / spread;
      best.scale = covariance / spread;
      best.minimum = with_minimum ? total_ / mass_ - best.scale * mean_code : 0.0f;
    };
    for (int attempt = 0; attempt < tries; ++attempt) {
      const float stretch = (attempt - tries / 2) * 2.0f / tries;
      if (with_minimum) {
        const float scale = (high_ - low_) / (2 * zero_ - 1 + stretch);
        consider({scale, (high_ + low_ + scale) / 2});
      } else {
        consider({extreme / -(zero_ + stretch), 0});
      }
    }
    const Grid nearest{round_to_half(best.scale), round_to_half(best.minimum)};
    if (!(std::fabs(best.scale) < kCoarseScale)) return nearest;
    // Halves this small are far apart, and rounding down to one clips the largest weights.
    const Grid wider{nearest.scale + std::copysign(kSmallestHalf, best.scale), nearest.minimum};
    return error_of(wider) < error_of(nearest) ? wider : nearest;
  }

  void write_codes(Grid grid, uint8_t* out) const {
    for (int v = 0; v < kTileVectors; ++v) {
      store_bytes(out + v * kLanes, Ints(round(v, grid.minimum, inverse_of(grid)) + zero_ + kRounder));
    }
  }

 private:
  static float inverse_of(Grid grid) { return std::fabs(grid.scale) > 1e-30f ? 1.0f / grid.scale : 0.0f; }

  Floats round(int v, float offset, float inverse) const {
    const Floats clamped = minimum(maximum((x_[v] - offset) * inverse, splat(-zero_)), splat(zero_ - 1));
    return (clamped + kRounder) - kRounder;
  }

  float error_of(Grid grid) const {
    Floats errors{};
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats miss = round(v, grid.minimum, inverse_of(grid)) * grid.scale + grid.minimum - x_[v];
      errors += w_[v] * miss * miss;
    }
    return sum_of(errors);
  }

  Floats x_[kTileVectors], w_[kTileVectors];
  float zero_, low_, high_, mass_, total_;
};

}  // namespace

void search_scales(const float* weights, size_t outputs, size_t inputs, const float* importance, int bits,
                   uint8_t* codes, float* scales, float* minimums) {
  const int tries = bits == 8 ? 1 : 12;
  for (size_t group = 0; group < outputs * inputs / kTile; ++group) {
    const Group values(weights + group * kTile, importance + group * kTile % inputs, bits);
    const Grid grid = values.search(minimums != nullptr, tries);
    values.write_codes(grid, codes + group * kTile);
    scales[group] = grid.scale;
    if (minimums) minimums[group] = grid.minimum;
  }
}

}  // namespace tilefill
