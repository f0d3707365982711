// Quantized weights times int8 activations.
//
// Weights stay still: a slice of a tile is unpacked into registers once, and every row passes over it. So each
// weight is read once, at an even pace that lets memory overlap arithmetic, and unpacking costs nothing per row.
#pragma once

#include "vector.h"

#if defined(__aarch64__)
#include "dot_neon.h"
#else
#include "dot_x86.h"
#endif

namespace tilefill {
namespace {

constexpr size_t kWeightsAhead = 4096;
constexpr int kPlaneBytes = kTile * 4;
constexpr int kSliceOutputs = kIntegerVectors * kLanes;

void quantize(const float* x, int width, Block* out, int stride) {
  for (int start = 0; start < width; start += kTile, out += stride) {
    Floats values[kTileVectors], peaks{}, sums{};
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      values[v] = load<Floats>(x + start + v * kLanes);
      peaks = maximum(peaks, absolute(values[v]));
      if constexpr (kLimitPairs) {
        const Floats neighbours = Floats(Longs(values[v]) << 32 | Longs(values[v]) >> 32);
        peaks = maximum(peaks, absolute(values[v] + neighbours));
      }
    }
    const float peak = max_of(peaks), inverse = peak > 1e-30f ? 127.0f / peak : 0.0f;
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const Floats rounded = values[v] * inverse + kRounder;
      store_bytes(out->codes + v * kLanes, Ints(rounded));
      sums += rounded - kRounder;
    }
    const float sum = sum_of(sums);
    // Codes cannot carry a NaN, so the sum passes it on through the scale.
    out->scale = peak * (1.0f / 127) + 0.0f * sum;
    out->offset = -8.0f * sum * out->scale;
  }
}

// The codes, scales and minimums of kSliceOutputs outputs of one tile.
template <Format F>
struct Slice {
  static constexpr int kBits = bits_of(F), kZero = 1 << (kBits - 1);
  Codes codes;
  Floats scales[kIntegerVectors], minimums[kIntegerVectors];

  INLINE Slice(const uint8_t* tile, int first_output) {
    UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
      const int output = first_output + v * kLanes;
      UNROLL for (int quad = 0; quad < kQuads; ++quad) codes[quad][v] = unpack(tile + 4 * output, quad);
      scales[v] = load_halves(tile + code_bytes(F) + 2 * output);
      if constexpr (has_minimum(F)) minimums[v] = load_halves(tile + code_bytes(F) + 2 * (kTile + output)) * -0.125f;
    }
    arrange(codes);
  }

  static INLINE Words unpack(const uint8_t* planes, int quad) {
    Words codes = load<Words>(planes + (kBits == 8 ? quad : quad / 2) * kPlaneBytes);
    if constexpr (kBits < 8) codes = codes >> quad % 2 * 4 & 0x0f0f0f0fu;
    if constexpr (kBits == 5 || kBits == 6) {
      constexpr int kHighBits = kBits - 4;
      const Words high = load<Words>(planes + (4 + quad * kHighBits / 8) * kPlaneBytes);
      const int shift = quad * kHighBits % 8;
      codes |= (shift < 4 ? high << (4 - shift) : high >> (shift - 4)) & ((1u << kHighBits) - 1) * 0x10101010u;
    }
    using Chars = uint8_t __attribute__((vector_size(kVectorBytes)));
    return kSignedCodes ? Words(Chars(codes) - uint8_t(kZero)) : codes;
  }

  INLINE Floats add_to(Floats total, Ints sum, int v, const Block& x) const {
    Floats product;
    if constexpr (kSignedCodes) {
      product = to_floats(sum) * x.scale;
    } else {
      product = fma(to_floats(sum), splat(x.scale), splat(x.offset) * (kZero / 8.0f));
    }
    if constexpr (has_minimum(F)) total = fma(minimums[v], splat(x.offset), total);
    return fma(product, scales[v], total);
  }
};

// Memory binds one row, so its totals stay in registers and nothing but weights moves.
template <Format F>
void multiply_one_row(const uint8_t* tile, int tiles, const Block* x, float* out) {
  Floats totals[kTileVectors] = {};
  for (const Block* end = x + tiles; x < end; ++x, tile += tile_bytes(F)) {
    prefetch(tile, kWeightsAhead, tile_bytes(F));
    UNROLL for (int first = 0; first < kTileVectors; first += kIntegerVectors) {
      const Slice<F> slice(tile, first * kLanes);
      Ints sums[1][kIntegerVectors];
      dot<bits_of(F)>(slice.codes, x, sums);
      UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
        totals[first + v] = slice.add_to(totals[first + v], sums[0][v], v, *x);
      }
    }
  }
  UNROLL for (int v = 0; v < kTileVectors; ++v) store(out + v * kLanes, totals[v]);
}

template <Format F>
void multiply_integer(const uint8_t* tile, int tiles, const Block* x, int rows, float* out) {
  if (rows == 1) return multiply_one_row<F>(tile, tiles, x, out);
  __builtin_memset(out, 0, sizeof(float) * kTile * rows);
  for (; tiles > 0; --tiles, x += rows, tile += tile_bytes(F)) {
    prefetch(tile, kWeightsAhead, tile_bytes(F));
    for (int first_output = 0; first_output < kTile; first_output += kSliceOutputs) {
      const Slice<F> slice(tile, first_output);
      in_blocks<kIntegerRows>(rows, [&]<int Rows>(int first_row) __attribute__((always_inline)) {
        Ints sums[Rows][kIntegerVectors];
        dot<bits_of(F)>(slice.codes, x + first_row, sums);
        UNROLL for (int row = 0; row < Rows; ++row) {
          const Block inputs = x[first_row + row];
          UNROLL for (int v = 0; v < kIntegerVectors; ++v) {
            float* total = out + (first_row + row) * kTile + first_output + v * kLanes;
            store(total, slice.add_to(load<Floats>(total), sums[row][v], v, inputs));
          }
        }
      });
    }
  }
}

}  // namespace
}  // namespace tilefill
