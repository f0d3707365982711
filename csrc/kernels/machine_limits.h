// Loops that find the machine's limits: memory bandwidth and int8 throughput.
#pragma once

#include "integer_tiles.h"
#include "vector.h"

namespace tilefill {
namespace {

// Several streams at once, because one keeps too few cache lines in flight on some CPUs.
int read_memory(const uint8_t* data, size_t bytes) {
  constexpr int kStreams = 4;
  const size_t stream_bytes = bytes / (kStreams * 64) * 64;
  Ints seen{};
  for (size_t line = 0; line < stream_bytes; line += 64) {
    UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      const uint8_t* at = data + stream * stream_bytes + line;
      prefetch(at, kWeightsAhead / 2, 64);
      UNROLL for (int i = 0; i < 64; i += kVectorBytes) seen |= load<Ints>(at + i);
    }
  }
  return int(any_above(to_floats(seen), Floats{}));
}

// The matrix kernels' dot products alone: no weights to load or unpack, no scales to apply.
int spin_dot(int64_t multiply_adds) {
  static const uint8_t tile[tile_bytes(Format::kQ4)] = {};
  Block rows[kIntegerRows] = {};
  const uint8_t* opaque_tile = tile;
  asm volatile("" : "+r"(opaque_tile));
  const Slice<Format::kQ4> slice(opaque_tile, 0);
  Ints sums[kIntegerRows][kIntegerVectors] = {};
  for (; multiply_adds > 0; multiply_adds -= kTile * kSliceOutputs * kIntegerRows) {
    asm volatile("" : : "r"(rows) : "memory");
    dot<4, 0, kQuads>(slice.codes, rows, sums);
    asm volatile("" : : "r"(sums) : "memory");
  }
  return sums[0][0][0];
}

}  // namespace
}  // namespace tilefill
