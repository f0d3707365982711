// Vector types and operations for the instruction set that this translation unit is compiled for.
// A header in isa/ supplies the few operations that the compiler's vector extensions cannot express well.
#pragma once

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace tilefill {
namespace {

#if defined(__AVX512BW__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kTileVectors = kTile / kLanes;
// The inputs of a tile come in 8 quads: a lane holds the codes of four consecutive inputs for one output.
constexpr int kQuads = kTile / 4;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Longs = uint64_t __attribute__((vector_size(kVectorBytes)));

template <class T>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}
// Subtracting zero, unlike adding it, changes no float, so this compiles to a bare broadcast.
INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value - Ints{}; }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

}  // namespace
}  // namespace tilefill

#if defined(__AVX512BW__)
#include "isa/avx512.h"
#elif defined(__AVX2__)
#include "isa/avx2.h"
#elif defined(__aarch64__)
#include "isa/neon.h"
#else
#include "isa/portable.h"
#endif

namespace tilefill {
namespace {

// Adding this rounds a small float to the nearest integer, which is left in the low bits.
constexpr float kRounder = 12582912.0f;
constexpr float kLog2E = 1.44269504089f;

INLINE Floats absolute(Floats x) { return Floats(Words(x) & 0x7fffffffu); }
INLINE Floats select(Ints mask, Floats yes, Floats no) { return mask ? yes : no; }
INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[kMaxLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// 2^x for x below 128, and exactly 0 under -125. A table that fills one register gives 2^(j / lanes), and a cubic
// covers the remainder.
INLINE Floats exp2_by_table(Floats x) {
  static constexpr float sixteenths[16] = {1.0f,        1.04427378f, 1.09050773f, 1.13878863f, 1.18920712f, 1.24185781f,
                                           1.29683955f, 1.35425555f, 1.41421356f, 1.47682615f, 1.54221083f, 1.61049033f,
                                           1.68179283f, 1.75625216f, 1.83400809f, 1.91520656f};
  Floats table;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) table[lane] = sixteenths[lane * 16 / kLanes];
  const Floats shifted = x + kRounder / kLanes;
  const Floats rest = x - (shifted - kRounder / kLanes);
  Floats series = fma(rest, splat(0.0555041087f), splat(0.240226507f));
  series = fma(rest, series, splat(0.693147181f));
  const Floats entry = lookup(table, Ints(shifted));
  const Words exponent = (Words(shifted) / kLanes) << 23;
  const Floats scaled = Floats(Words(entry) + exponent);
  return select(x < -125.0f, Floats{}, fma(scaled * rest, series, scaled));
}

// Calls body<Size>(first) over [0, count) in blocks of Most, then once for the rest.
template <int Most, class Body>
INLINE void in_blocks(int count, Body body, int first = 0) {
  for (; first + Most <= count; first += Most) body.template operator()<Most>(first);
  if constexpr (Most > 1) {
    if (first < count) in_blocks<Most - 1>(count, body, first);
  }
}

// Asks for bytes that lie `ahead` of data. That may be past the end of the array, hence the integer arithmetic.
INLINE void prefetch(const void* data, size_t ahead, size_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(data) + ahead;
  UNROLL for (size_t line = 0; line < bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + line));
  }
}

}  // namespace
}  // namespace tilefill
