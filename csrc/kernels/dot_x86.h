// Integer dot products of unsigned weight codes and signed activations, in the two forms that x86 has.
// The portable kernels imitate the older form. `dot` sums over the quads from First to End.
#pragma once

#include "vector.h"

namespace tilefill {
namespace {

constexpr bool kSignedCodes = false;
using Codes = Words[kQuads][kIntegerVectors];

INLINE void arrange(Codes&) {}

// Keeps the compiler from reassociating sums, which lengthens live ranges until registers spill.
template <class Vector>
INLINE void pin([[maybe_unused]] Vector& value) {
#if defined(__AVX2__)
  asm("" : "+v"(value));
#endif
}

#if defined(TILEFILL_DOT_QUADS)

constexpr bool kLimitPairs = false;

template <int Bits, int First, int End, int Rows>
INLINE void dot(const Codes& codes, const Block* x, Ints (&sums)[Rows][kIntegerVectors]) {
  UNROLL for (int quad = First; quad < End; ++quad) {
    UNROLL for (int row = 0; row < Rows; ++row) {
      const Ints inputs = splat(load<int32_t>(x[row].codes + 4 * quad));
      UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
        sums[row][v] = dot_quads(quad > First ? sums[row][v] : Ints{}, codes[quad][v], inputs);
        pin(sums[row][v]);
      }
    }
  }
}

#else

// Products are added in pairs, in 16 bits. Activations are scaled so that no pair of them sums past 128; then even
// 8-bit codes cannot overflow, and narrower ones can stay in 16 bits for several quads.
constexpr bool kLimitPairs = true;

template <int Bits, int First, int End, int Rows>
INLINE void dot(const Codes& codes, const Block* x, Ints (&sums)[Rows][kIntegerVectors]) {
  constexpr int kSafeQuads = Bits == 8 ? 1 : Bits == 6 ? 4 : End - First;
  static_assert(kSafeQuads * ((1 << Bits) - 1) * 128 <= INT16_MAX);
  UNROLL for (int row = 0; row < Rows; ++row) {
    Shorts partial[kIntegerVectors];
    UNROLL for (int quad = First; quad < End; ++quad) {
      const Ints inputs = splat(load<int32_t>(x[row].codes + 4 * quad));
      UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
        const Shorts pairs = dot_pairs(codes[quad][v], inputs);
        partial[v] = quad % kSafeQuads ? partial[v] + pairs : pairs;
        pin(partial[v]);
        if ((quad + 1) % kSafeQuads) continue;
        sums[row][v] = quad < First + kSafeQuads ? add_pairs(partial[v]) : sums[row][v] + add_pairs(partial[v]);
        pin(sums[row][v]);
      }
    }
  }
}

#endif

}  // namespace
}  // namespace tilefill
