// Integer dot products of signed weight codes and signed activations on Arm: smmla, sdot, or widening multiplies.
#pragma once

#include "vector.h"

namespace tilefill {
namespace {

constexpr bool kSignedCodes = true;
constexpr bool kLimitPairs = false;
using Codes = Words[kQuads][kIntegerVectors];

#if defined(__ARM_FEATURE_MATMUL_INT8)

// smmla multiplies 2 rows by 2 outputs over 8 inputs, so two quads of four outputs become two pairs of outputs.
INLINE void arrange(Codes& codes) {
  UNROLL for (int quad = 0; quad < kQuads; quad += 2) {
    UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
      const Words first = codes[quad][v], second = codes[quad + 1][v];
      codes[quad][v] = vzip1q_u32(first, second);
      codes[quad + 1][v] = vzip2q_u32(first, second);
    }
  }
}

template <int Bits, int First, int End, int Rows>
INLINE void dot(const Codes& codes, const Block* x, Ints (&sums)[Rows][kIntegerVectors]) {
  UNROLL for (int row = 0; row < Rows; row += 2) {
    const int partner = row + 1 < Rows ? row + 1 : row;
    int32x4_t products[kIntegerVectors][2] = {};
    UNROLL for (int quad = First; quad < End; quad += 2) {
      const int64x2_t a = load<int64x2_t>(x[row].codes + quad / 4 * 16);
      const int64x2_t b = load<int64x2_t>(x[partner].codes + quad / 4 * 16);
      const int8x16_t inputs = int8x16_t(quad % 4 ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
      UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
        products[v][0] = vmmlaq_s32(products[v][0], inputs, int8x16_t(codes[quad][v]));
        products[v][1] = vmmlaq_s32(products[v][1], inputs, int8x16_t(codes[quad + 1][v]));
      }
    }
    UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
      sums[partner][v] = Ints(vzip2q_s64(int64x2_t(products[v][0]), int64x2_t(products[v][1])));
      sums[row][v] = Ints(vzip1q_s64(int64x2_t(products[v][0]), int64x2_t(products[v][1])));
    }
  }
}

#else

INLINE void arrange(Codes&) {}

template <int Lane>
INLINE Ints dot_quad(Ints sums, Words codes, int8x16_t inputs) {
  const int8x16_t weights = int8x16_t(codes);
#if defined(__ARM_FEATURE_DOTPROD)
  return vdotq_laneq_s32(sums, weights, inputs, Lane);
#else
  const int8x16_t quad = int8x16_t(vdupq_laneq_s32(int32x4_t(inputs), Lane));
  const int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(quad));
  return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(weights, quad)));
#endif
}

template <int Bits, int First, int End, int Rows>
INLINE void dot(const Codes& codes, const Block* x, Ints (&sums)[Rows][kIntegerVectors]) {
  UNROLL for (int quad = First; quad < End; quad += 4) {
    UNROLL for (int row = 0; row < Rows; ++row) {
      const int8x16_t inputs = load<int8x16_t>(x[row].codes + 4 * quad);
      UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
        Ints sum = dot_quad<0>(quad > First ? sums[row][v] : Ints{}, codes[quad][v], inputs);
        sum = dot_quad<1>(sum, codes[quad + 1][v], inputs);
        sum = dot_quad<2>(sum, codes[quad + 2][v], inputs);
        sums[row][v] = dot_quad<3>(sum, codes[quad + 3][v], inputs);
      }
    }
  }
}

#endif

}  // namespace
}  // namespace tilefill
