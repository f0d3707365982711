// 64-bit Arm. The integer dot products, which differ by extension, are in dot_neon.h.
#pragma once

#include <arm_neon.h>

namespace tilefill {
namespace {

constexpr int kIntegerVectors = 2, kIntegerRows = 4;
constexpr int kFloatVectors = 4, kFloatRows = 4;

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE float max_of(Floats x) { return vmaxvq_f32(x); }
INLINE float sum_of(Floats x) { return vaddvq_f32(x); }
INLINE bool any_above(Floats a, Floats b) { return vmaxvq_u32(vcgtq_f32(a, b)) != 0; }
INLINE Floats lookup(Floats table, Ints index) {
  const Words bytes = (Words(index) & 3) * 0x04040404u + 0x03020100u;
  return Floats(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(bytes)));
}
INLINE Words lookup_nibbles(const int8_t* table, Words index) {
  return Words(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(index)));
}
INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE void store_halves(void* to, Floats x) { store(to, vcvt_f16_f32(x)); }
INLINE Ints load_bytes(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(vdup_n_s32(load<int32_t>(from))))));
}
INLINE void store_bytes(void* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(x);
  store(to, vget_lane_s32(int32x2_t(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

}  // namespace
}  // namespace tilefill
