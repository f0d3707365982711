// AVX2 with FMA and F16C, with or without AVX-VNNI.
#pragma once

#include <immintrin.h>

namespace tilefill {
namespace {

constexpr int kIntegerVectors = 1, kIntegerRows = 4;
constexpr int kFloatVectors = 2, kFloatRows = 6;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE float max_of(Floats x) {
  x = maximum(x, _mm256_permute2f128_ps(x, x, 1));
  x = maximum(x, _mm256_permute_ps(x, 0x4e));
  return maximum(x, _mm256_permute_ps(x, 0xb1))[0];
}
INLINE float sum_of(Floats x) {
  x += _mm256_permute2f128_ps(x, x, 1);
  x += _mm256_permute_ps(x, 0x4e);
  return x[0] + x[1];
}
INLINE bool any_above(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a > b)) != 0; }
INLINE Floats lookup(Floats table, Ints index) { return _mm256_permutevar8x32_ps(table, __m256i(index)); }
INLINE Words lookup_nibbles(const int8_t* table, Words index) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(index)));
}
INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_halves(void* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Ints load_bytes(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)))); }
INLINE void store_bytes(void* to, Ints x) {
  const Ints low = Ints(_mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400)));
  store(to, low[0]);
  store(static_cast<char*>(to) + 4, low[4]);
}

#if defined(__AVXVNNI__)
#define TILEFILL_DOT_QUADS
INLINE Ints dot_quads(Ints sums, Words codes, Ints x) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(x)));
}
#else
INLINE Shorts dot_pairs(Words codes, Ints x) { return Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(x))); }
INLINE Ints add_pairs(Shorts x) { return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1))); }
#endif

}  // namespace
}  // namespace tilefill
