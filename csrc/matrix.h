// A view of packed weights.
#pragma once

#include <memory>
#include <string>

#include "kernels/kernels.h"

namespace tilefill {

Format format_named(const std::string& name);

class Matrix {
 public:
  // `owner` keeps the bytes alive. Outputs are padded to whole strips.
  Matrix(const uint8_t* data, size_t bytes, Format format, int outputs, int inputs, std::shared_ptr<void> owner);

  Format format() const { return format_; }
  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  int strips() const { return (outputs_ + kTile - 1) / kTile; }
  int tiles_per_strip() const { return inputs_ / kTile; }
  size_t strip_bytes() const { return size_t(tiles_per_strip()) * tile_bytes(format_); }
  const uint8_t* strip(int index) const { return data_ + index * strip_bytes(); }

  // The weights of one output, as floats: an embedding.
  void read_output(int output, float* out) const;

 private:
  const uint8_t* data_;
  Format format_;
  int outputs_, inputs_;
  std::shared_ptr<void> owner_;
};

}  // namespace tilefill
