#include "machine.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "platform.h"
#include "require.h"
#include "thread_pool.h"

namespace tilefill {
namespace {

template <class Task>
double best_seconds(ThreadPool& pool, int tasks, int repeats, Task task) {
  double best = 1e30;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    const auto started = std::chrono::steady_clock::now();
    pool.run(tasks, task);
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count());
  }
  return best;
}

}  // namespace

double read_bytes_per_second(const Kernels& kernels, int threads, size_t bytes, int repeats) {
  constexpr size_t kPiece = 1 << 20;
  require(bytes >= kPiece && bytes <= size_t(2) << 30 && repeats > 0 && repeats <= 100, "the sweep is out of range");
  ThreadPool pool(threads);
  const Pages memory(bytes);
  const int pieces = int(bytes / kPiece);
  pool.run(pieces, [&](int piece, int) { std::memset(memory.data() + piece * kPiece, 1, kPiece); });
  const auto read = [&](int piece, int) { kernels.read_memory(memory.data() + piece * kPiece, kPiece); };
  return double(pieces * kPiece) / best_seconds(pool, pieces, repeats, read);
}

double multiply_adds_per_second(const Kernels& kernels, int threads) {
  constexpr int64_t kPiece = 1 << 26;
  ThreadPool pool(threads);
  const int pieces = 64 * threads;
  return double(kPiece) * pieces / best_seconds(pool, pieces, 5, [&](int, int) { kernels.spin_dot(kPiece); });
}

}  // namespace tilefill
