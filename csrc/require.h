// Everything that comes from Python is checked before a kernel sees it.
#pragma once

#include <stdexcept>

namespace tilefill {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace tilefill
