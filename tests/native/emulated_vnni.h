// Forced into variant.cpp, this runs the VNNI kernels on CPUs that lack the one instruction that sets them apart.
#pragma once

#include <immintrin.h>

#include <cstdint>

// vpdpbusd, as Intel's manual defines it.
template <class Vector>
static inline Vector emulated_dpbusd(Vector sums, Vector unsigned_bytes, Vector signed_bytes) {
  typedef int32_t Lanes __attribute__((vector_size(sizeof(Vector))));
  typedef uint32_t UnsignedLanes __attribute__((vector_size(sizeof(Vector))));
  Lanes total = Lanes(sums);
  for (int shift = 0; shift < 32; shift += 8) {
    total += Lanes(UnsignedLanes(unsigned_bytes) >> shift & 255) *
             (Lanes(UnsignedLanes(signed_bytes) << (24 - shift)) >> 24);
  }
  return Vector(total);
}

#define __AVX512VNNI__ 1
#define __AVXVNNI__ 1
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 emulated_dpbusd<__m256i>
#define _mm512_dpbusd_epi32 emulated_dpbusd<__m512i>
