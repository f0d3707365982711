// Any little-endian CPU: nothing but the compiler's vector extensions.
#pragma once

#include "../half.h"

namespace tilefill {
namespace {

constexpr int kIntegerVectors = 2, kIntegerRows = 1;
constexpr int kFloatVectors = 2, kFloatRows = 4;

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats minimum(Floats a, Floats b) { return a < b ? a : b; }
INLINE float max_of(Floats x) {
  x = maximum(x, Floats{x[2], x[3], x[0], x[1]});
  return x[0] > x[1] ? x[0] : x[1];
}
INLINE float sum_of(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }
INLINE bool any_above(Floats a, Floats b) {
  const Longs above = Longs(a > b);
  return (above[0] | above[1]) != 0;
}
INLINE Floats lookup(Floats table, Ints index) {
  index &= 3;
  return Floats{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}
INLINE Words lookup_nibbles(const int8_t* table, Words index) {
  using Chars = int8_t __attribute__((vector_size(kVectorBytes)));
  Chars bytes = Chars(index);
  for (int at = 0; at < kVectorBytes; ++at) bytes[at] = table[bytes[at]];
  return Words(bytes);
}
INLINE Floats load_halves(const void* from) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  return from_half<Floats>(__builtin_convertvector(load<Halves>(from), Words));
}
INLINE void store_halves(void* to, Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) store(static_cast<char*>(to) + 2 * lane, to_half(x[lane]));
}
using Bytes = int8_t __attribute__((vector_size(kLanes)));
INLINE Ints load_bytes(const void* from) { return __builtin_convertvector(load<Bytes>(from), Ints); }
INLINE void store_bytes(void* to, Ints x) { store(to, __builtin_convertvector(x, Bytes)); }

INLINE Shorts dot_pairs(Words codes, Ints x) {
  const Shorts even = Shorts(codes & 0x00ff00ffu), odd = Shorts((codes >> 8) & 0x00ff00ffu);
  return even * (Shorts(Words(x) << 8) >> 8) + odd * (Shorts(x) >> 8);
}
INLINE Ints add_pairs(Shorts x) { return (Ints(Words(x) << 16) >> 16) + (Ints(x) >> 16); }

}  // namespace
}  // namespace tilefill
