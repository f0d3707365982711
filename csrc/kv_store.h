// The memory behind KV pages. Python decides who owns which page.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "platform.h"

namespace tilefill {

class KvStore {
 public:
  KvStore(const std::string& type, int pages, int layers, int heads, int head_dim);

  const KvType type;
  const int pages, layers, heads, head_dim;

  size_t block_bytes() const { return kv_block_layout(type, head_dim).bytes; }
  size_t page_bytes() const { return block_bytes() * heads * layers; }
  uint8_t* block(int page, int layer, int head) const {
    return memory_.data() + page * page_bytes() + (size_t(layer) * heads + head) * block_bytes();
  }

  void copy_page(int from, int to);
  // Slots are numbered across the store: page * 32 + offset.
  void copy_slot(int from, int to);
  enum Direction { kRead, kWrite };
  size_t slot_elements() const { return size_t(layers) * 2 * heads * head_dim; }
  // Moves f16 KV out of or into `entries`, which is [slot][layer][keys or values][head][dimension].
  void exchange(const std::vector<int>& slots, std::vector<uint16_t>& entries, Direction direction);
  // Copies one position between blocks, bit for bit.
  void copy_position(const uint8_t* from, int from_offset, uint8_t* to, int to_offset) const;

 private:
  Pages memory_;
};

}  // namespace tilefill
