// Everything that depends on the operating system or asks the CPU what it can do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace tilefill {

// The kernels that this CPU can run, fastest first.
std::vector<const Kernels*> supported_kernels();
// Throws std::invalid_argument if this CPU cannot run them.
const Kernels& find_kernels(const std::string& name);

long process_id();
void pause_briefly();

// Zeroed, page-aligned address space. Memory is taken only when touched. Throws std::bad_alloc.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes);
  Pages(Pages&& other) noexcept { *this = std::move(other); }
  Pages& operator=(Pages&& other) noexcept;
  ~Pages();

  template <class T = uint8_t>
  T* data() const {
    return static_cast<T*>(data_);
  }
  // Grows to at least this size. The contents are lost if it does.
  void reserve(size_t bytes) {
    if (bytes > bytes_) *this = Pages(bytes);
  }

 private:
  void* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace tilefill
