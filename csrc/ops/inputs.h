// The left side of a matrix product: rows normed, quantized and cut into bands that fit the second-level cache.
#pragma once

#include <span>

#include "op.h"

namespace tilefill {

class Inputs {
 public:
  static constexpr int kMaxBandRows = 64;

  // Takes the given rows of `source`, or its first `rows` if `picks` is null.
  Inputs(Workspace& space, const Buffer& source, const Norm* norm, std::span<const Matrix> matrices, int rows,
         const int* picks = nullptr);

  int bands() const { return (rows_ + band_rows_ - 1) / band_rows_; }
  int first_row(int band) const { return band * band_rows_; }
  int rows_in(int band) const { return std::min(band_rows_, rows_ - first_row(band)); }

  // out[rows_in(band)][32]
  void multiply(const Matrix& matrix, int strip, int band, float* out) const;

 private:
  Workspace& space_;
  int rows_, width_, band_rows_;
  const float* floats_;
};

// Starts the first weights that a thread will read on their way from memory.
void prefetch_strip(const Matrix& matrix, int strip);

}  // namespace tilefill
