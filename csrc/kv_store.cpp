#include "kv_store.h"

#include <cstring>

#include "require.h"

namespace tilefill {
namespace {

KvType kv_type_named(const std::string& name) {
  constexpr const char* names[kKvTypes] = {"f32", "f16", "q8", "q4"};
  for (int index = 0; index < kKvTypes; ++index) {
    if (name == names[index]) return KvType(index);
  }
  throw std::invalid_argument("unknown KV type");
}

template <int Bits>
void copy_element(const uint8_t* from_line, int from_column, uint8_t* to_line, int to_column) {
  if constexpr (Bits == 4) {
    const int nibble = from_line[from_column % 16] >> from_column / 16 * 4 & 15, shift = to_column / 16 * 4;
    to_line[to_column % 16] = uint8_t((to_line[to_column % 16] & 0xf0 >> shift) | nibble << shift);
  } else {
    std::memcpy(to_line + to_column * Bits / 8, from_line + from_column * Bits / 8, Bits / 8);
  }
}

template <KvType Type>
void copy_position_as(int head_dim, const uint8_t* from, int from_offset, uint8_t* to, int to_offset) {
  constexpr int kBits = bits_of(Type), kLine = kTile * kBits / 8;
  const KvBlockLayout layout = kv_block_layout(Type, head_dim);
  for (int d = 0; d < head_dim; ++d) copy_element<kBits>(from + d * kLine, from_offset, to + d * kLine, to_offset);
  for (int d = 0; d < head_dim; d += kTile) {
    std::memcpy(to + layout.values + (d + to_offset) * kLine, from + layout.values + (d + from_offset) * kLine, kLine);
  }
  if (!is_integer(Type)) return;
  copy_element<32>(from + layout.key_scales, from_offset, to + layout.key_scales, to_offset);
  copy_element<32>(from + layout.value_scales, from_offset, to + layout.value_scales, to_offset);
}

}  // namespace

KvStore::KvStore(const std::string& type, int pages, int layers, int heads, int head_dim)
    : type(kv_type_named(type)), pages(pages), layers(layers), heads(heads), head_dim(head_dim) {
  require(pages > 0 && pages <= 1 << 24, "the number of KV pages is out of range");
  require(layers > 0 && layers <= 1024 && heads > 0 && heads <= 1024, "layers or heads are out of range");
  require(head_dim > 0 && head_dim <= kMaxHeadDim && head_dim % kTile == 0, "the head size is out of range");
  memory_ = Pages(pages * page_bytes());
}

void KvStore::copy_page(int from, int to) {
  require(from >= 0 && from < pages && to >= 0 && to < pages, "a KV page is out of range");
  std::memmove(block(to, 0, 0), block(from, 0, 0), page_bytes());
}

void KvStore::copy_slot(int from, int to) {
  require(from >= 0 && to >= 0 && from / kPagePositions < pages && to / kPagePositions < pages,
          "a slot is out of range");
  for (int layer = 0; layer < layers && from != to; ++layer) {
    for (int head = 0; head < heads; ++head) {
      copy_position(block(from / kPagePositions, layer, head), from % kPagePositions,
                    block(to / kPagePositions, layer, head), to % kPagePositions);
    }
  }
}

void KvStore::exchange(const std::vector<int>& slots, std::vector<uint16_t>& entries, Direction direction) {
  require(type == KvType::kF16, "only f16 KV can be exchanged");
  require(entries.size() == slots.size() * slot_elements(), "the entries do not match the slots");
  for (int slot : slots) require(slot >= 0 && slot / kPagePositions < pages, "a slot is out of range");
  const auto move = [&](uint16_t& stored, uint16_t& entry) { direction == kRead ? entry = stored : stored = entry; };
  // The slot is the inner loop because a block's keys are transposed: neighbouring slots share its cache lines.
  for (int layer = 0; layer < layers; ++layer) {
    for (int head = 0; head < heads; ++head) {
      for (size_t index = 0; index < slots.size(); ++index) {
        uint8_t* stored = block(slots[index] / kPagePositions, layer, head);
        auto* keys = reinterpret_cast<uint16_t*>(stored);
        auto* values = reinterpret_cast<uint16_t*>(stored + kv_block_layout(type, head_dim).values);
        uint16_t* key = &entries[index * slot_elements() + (size_t(layer) * 2 * heads + head) * head_dim];
        const int offset = slots[index] % kPagePositions;
        for (int d = 0; d < head_dim; ++d) {
          move(keys[d * kTile + offset], key[d]);
          move(values[(d / kTile * kTile + offset) * kTile + d % kTile], key[heads * head_dim + d]);
        }
      }
    }
  }
}

void KvStore::copy_position(const uint8_t* from, int from_offset, uint8_t* to, int to_offset) const {
  using enum KvType;
  constexpr decltype(&copy_position_as<kF32>) by_type[kKvTypes] = {copy_position_as<kF32>, copy_position_as<kF16>,
                                                                   copy_position_as<kQ8>, copy_position_as<kQ4>};
  by_type[int(type)](head_dim, from, from_offset, to, to_offset);
}

}  // namespace tilefill
