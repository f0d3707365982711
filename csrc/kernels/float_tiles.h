// Float rows times a panel of 32 columns. This one kernel serves f16 and f32 weights, keys and values.
#pragma once

#include "integer_tiles.h"
#include "vector.h"

namespace tilefill {
namespace {

// A line is 32 elements of Bits bits. 4-bit lines keep columns 0-15 in the low nibbles and 16-31 in the high ones.
template <int Bits>
INLINE Floats load_elements(const uint8_t* line, int column) {
  if constexpr (Bits == 32) return load<Floats>(line + 4 * column);
  if constexpr (Bits == 16) return load_halves(line + 2 * column);
  if constexpr (Bits == 8) return to_floats(load_bytes(line + column));
  if constexpr (Bits == 4)
    return to_floats(Ints(Words(load_bytes(line + column % 16)) << (column < 16 ? 28 : 24)) >> 28);
}

// Walks over the bytes that are needed next, a little for each line multiplied, so that memory overlaps arithmetic.
struct Lookahead {
  const uint8_t* next;
  size_t step, done = 0;

  // Paced for multiplying this many lines by this many rows.
  Lookahead(const uint8_t* next, size_t bytes, int lines, int rows) : next(next) {
    const size_t turns = size_t(lines) * (kTileVectors / kFloatVectors) * ((rows + kFloatRows - 1) / kFloatRows);
    step = (bytes + turns - 1) / turns;
  }
};

// out[rows][32] += x[rows][depth] * panel[depth][32], adding in order of depth.
template <int Bits>
void multiply_panel(const uint8_t* panel, int depth, const float* x, int x_stride, int rows, float* out, int out_stride,
                    Lookahead& lookahead) {
  const uint8_t* const next = lookahead.next;
  const size_t step = lookahead.step;
  size_t done = lookahead.done;
  in_blocks<kFloatRows>(rows, [&]<int Rows>(int first_row) __attribute__((always_inline)) {
    const float* inputs = x + size_t(first_row) * x_stride;
    for (int column = 0; column < kTile; column += kFloatVectors * kLanes) {
      float* outputs = out + size_t(first_row) * out_stride + column;
      Floats totals[Rows][kFloatVectors];
      UNROLL for (int row = 0; row < Rows; ++row) {
        UNROLL for (int v = 0; v < kFloatVectors; ++v) {
          totals[row][v] = load<Floats>(outputs + row * out_stride + v * kLanes);
        }
      }
      for (int k = 0; k < depth; ++k, done += step) {
        prefetch(next, done, Bits == 32 ? 128 : 64);
        Floats line[kFloatVectors];
        UNROLL for (int v = 0; v < kFloatVectors; ++v) {
          line[v] = load_elements<Bits>(panel + k * (kTile * Bits / 8), column + v * kLanes);
        }
        UNROLL for (int row = 0; row < Rows; ++row) {
          const Floats input = splat(inputs[size_t(row) * x_stride + k]);
          UNROLL for (int v = 0; v < kFloatVectors; ++v) totals[row][v] = fma(input, line[v], totals[row][v]);
        }
      }
      UNROLL for (int row = 0; row < Rows; ++row) {
        UNROLL for (int v = 0; v < kFloatVectors; ++v) store(outputs + row * out_stride + v * kLanes, totals[row][v]);
      }
    }
  });
  lookahead.done = done;
}

template <Format F>
void multiply_float(const uint8_t* tile, int tiles, const float* x, int rows, float* out) {
  __builtin_memset(out, 0, sizeof(float) * kTile * rows);
  Lookahead lookahead(tile, tile_bytes(F), kTile, rows);
  for (int index = 0; index < tiles; ++index, tile += tile_bytes(F)) {
    lookahead.done = size_t(index) * tile_bytes(F) + kWeightsAhead;
    multiply_panel<bits_of(F)>(tile, kTile, x + index * kTile, tiles * kTile, rows, out, kTile, lookahead);
  }
}

}  // namespace
}  // namespace tilefill
