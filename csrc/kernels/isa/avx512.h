// AVX-512 BW, with or without VNNI.
#pragma once

#include <immintrin.h>

namespace tilefill {
namespace {

// Register blocking: vectors of outputs by rows, for integer and for float tiles.
constexpr int kIntegerVectors = 2, kIntegerRows = 4;
constexpr int kFloatVectors = 2, kFloatRows = 8;

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE float max_of(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE float sum_of(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE bool any_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0; }
INLINE Floats lookup(Floats table, Ints index) { return _mm512_permutexvar_ps(__m512i(index), table); }
INLINE Words lookup_nibbles(const int8_t* table, Words index) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(index)));
}
INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE void store_halves(void* to, Floats x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Ints load_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE void store_bytes(void* to, Ints x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }

#if defined(__AVX512VNNI__)
#define TILEFILL_DOT_QUADS
INLINE Ints dot_quads(Ints sums, Words codes, Ints x) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(x)));
}
#else
INLINE Shorts dot_pairs(Words codes, Ints x) { return Shorts(_mm512_maddubs_epi16(__m512i(codes), __m512i(x))); }
INLINE Ints add_pairs(Shorts x) { return Ints(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1))); }
#endif

}  // namespace
}  // namespace tilefill
