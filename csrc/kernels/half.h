// IEEE half precision without hardware support. Infinities and NaNs never occur: values are clamped when stored.
#pragma once

#include <cstdint>

namespace tilefill {

constexpr float kLargestHalf = 65504.0f;

// Works on a uint32_t that holds the 16 bits, and on vectors of them.
template <class Float, class Bits>
static inline Float from_half(Bits half) {
  const Bits moved = (half & 0x8000u) << 16 | (half & 0x7fffu) << 13;
  return __builtin_bit_cast(Float, moved) * 0x1p112f;
}

// Rounds to nearest, ties to even. Needs |value| <= kLargestHalf.
static inline uint16_t to_half(float value) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, value), size = bits & 0x7fffffffu;
  const uint32_t normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13;
  // Adding 0.5 makes the float unit round to a multiple of 2^-24, the step of subnormal halves.
  const uint32_t subnormal = __builtin_bit_cast(uint32_t, __builtin_fabsf(value) + 0.5f) - 0x3f000000u;
  return uint16_t((bits >> 16 & 0x8000u) | (size < 113u << 23 ? subnormal : normal));
}

}  // namespace tilefill
