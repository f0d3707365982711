// Writing a position into a KV block, and folding a block into an online softmax.
#pragma once

#include "float_tiles.h"
#include "half.h"
#include "vector.h"

namespace tilefill {
namespace {

static_assert(kPagePositions == kTile);

// Rounds a vector to the stored type, one element a byte for the integer types, and returns its scale.
template <KvType Type>
INLINE float encode(const float* x, int head_dim, uint8_t* out) {
  constexpr int kBits = bits_of(Type);
  float scale = 1.0f, inverse = 1.0f;
  if constexpr (is_integer(Type)) {
    Floats peaks{};
    for (int d = 0; d < head_dim; d += kLanes) peaks = maximum(peaks, absolute(load<Floats>(x + d)));
    scale = max_of(peaks) / ((1 << (kBits - 1)) - 1);
    inverse = scale > 1e-30f ? 1.0f / scale : 0.0f;
  }
  for (int d = 0; d < head_dim; d += kLanes) {
    const Floats values = load<Floats>(x + d);
    if constexpr (kBits == 32) store(out + 4 * d, values);
    if constexpr (kBits == 16) {
      store_halves(out + 2 * d, minimum(maximum(values, splat(-kLargestHalf)), splat(kLargestHalf)));
    }
    if constexpr (kBits <= 8) store_bytes(out + d, Ints(values * inverse + kRounder));
  }
  return scale;
}

template <int Bits>
INLINE void put_element(uint8_t* lines, int line, int column, const uint8_t* encoded, int index) {
  if constexpr (Bits == 4) {
    uint8_t& pair = lines[line * 16 + column % 16];
    pair = column < 16 ? (pair & 0xf0) | (encoded[index] & 0x0f) : (pair & 0x0f) | encoded[index] << 4;
  } else {
    __builtin_memcpy(lines + (line * kTile + column) * (Bits / 8), encoded + index * (Bits / 8), Bits / 8);
  }
}

template <KvType Type>
void store_kv(uint8_t* block, int head_dim, int offset, const float* key, const float* value) {
  constexpr int kBits = bits_of(Type);
  const KvBlockLayout layout = kv_block_layout(Type, head_dim);
  uint8_t keys[4 * kMaxHeadDim], values[4 * kMaxHeadDim];
  const float key_scale = encode<Type>(key, head_dim, keys), value_scale = encode<Type>(value, head_dim, values);
  for (int d = 0; d < head_dim; ++d) put_element<kBits>(block, d, offset, keys, d);
  for (int d = 0; d < head_dim; d += kTile) {
    for (int column = 0; column < kTile; ++column) {
      put_element<kBits>(block + layout.values, d + offset, column, values, d + column);
    }
  }
  if constexpr (is_integer(Type)) {
    store(block + layout.key_scales + 4 * offset, key_scale);
    store(block + layout.value_scales + 4 * offset, value_scale);
  }
}

// Turns one query's 32 scores into unnormalised weights, and rescales its running totals if the maximum rises.
template <KvType Type>
INLINE void weigh(float* scores, const uint8_t* block, int head_dim, int base, const Softmax& state, int query) {
  const KvBlockLayout layout = kv_block_layout(Type, head_dim);
  const int first = state.first[query] - base, end = state.end[query] - base;
  Floats line[kTileVectors], peaks = splat(kLowest);
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    line[v] = load<Floats>(scores + v * kLanes);
    if constexpr (is_integer(Type)) line[v] *= load<Floats>(block + layout.key_scales + v * kVectorBytes);
    if (first > 0 || end < kPagePositions) {
      const Ints offsets = lane_numbers() + v * kLanes;
      line[v] = select((offsets >= first) & (offsets < end), line[v], splat(2 * kLowest));
    }
    peaks = maximum(peaks, line[v]);
  }
  float& peak = state.maxima[query];
  Floats sums = load<Floats>(state.sums + query * kMaxLanes);
  if (any_above(peaks, splat(peak))) {
    const float raised = max_of(peaks);
    const Floats shrink = exp2_by_table(splat(peak - raised));
    float* output = state.outputs + query * head_dim;
    for (int d = 0; d < head_dim; d += kLanes) store(output + d, load<Floats>(output + d) * shrink);
    sums *= shrink;
    peak = raised;
  }
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    Floats weights = exp2_by_table(line[v] - peak);
    sums += weights;
    if constexpr (is_integer(Type)) weights *= load<Floats>(block + layout.value_scales + v * kVectorBytes);
    store(scores + v * kLanes, weights);
  }
  store(state.sums + query * kMaxLanes, sums);
}

template <KvType Type>
void attend(const uint8_t* block, const uint8_t* next, int head_dim, int base, Softmax state, int count) {
  constexpr int kBits = bits_of(Type);
  const KvBlockLayout layout = kv_block_layout(Type, head_dim);
  Lookahead lookahead(next, layout.bytes, 2 * head_dim, count);
  for (int first = 0; first < count; first += kFloatRows) {
    const int rows = count - first < kFloatRows ? count - first : kFloatRows;
    // Positions that no query sees may hold anything, so their values are not read.
    int seen = 0;
    for (int row = first; row < first + rows; ++row) seen = state.end[row] - base > seen ? state.end[row] - base : seen;
    if (seen == 0) continue;
    alignas(64) float scores[kFloatRows * kPagePositions];
    UNROLL for (int i = 0; i < kFloatRows * kPagePositions; i += kLanes) store(scores + i, Floats{});
    multiply_panel<kBits>(block, head_dim, state.queries + first * head_dim, head_dim, rows, scores, kPagePositions,
                          lookahead);
    for (int row = 0; row < rows; ++row) {
      weigh<Type>(scores + row * kPagePositions, block, head_dim, base, state, first + row);
    }
    for (int d = 0; d < head_dim; d += kTile) {
      multiply_panel<kBits>(block + layout.values + d * (kTile * kBits / 8), seen < kTile ? seen : kTile, scores,
                            kPagePositions, rows, state.outputs + first * head_dim + d, head_dim, lookahead);
    }
  }
}

}  // namespace
}  // namespace tilefill
