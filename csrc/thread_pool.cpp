#include "thread_pool.h"

#include <chrono>
#include <stdexcept>

#include "platform.h"

namespace tilefill {
namespace {

// Long enough to bridge the Python code between two passes.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kPausesPerCheck = 64;

int checked(int threads) {
  if (threads < 1 || threads > 1024) throw std::invalid_argument("threads must be between 1 and 1024");
  return threads;
}

}  // namespace

ThreadPool::ThreadPool(int threads)
    : shares_(checked(threads)), workers_(std::make_unique<Workers>()), owner_(process_id()) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_->threads.emplace_back(&ThreadPool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (process_id() == owner_) {
    stop();
  } else {
    // A forked child has none of the workers, and would wait for them for ever.
    static_cast<void>(workers_.release());
  }
}

void ThreadPool::stop() {
  {
    std::lock_guard lock(workers_->mutex);
    stopping_ = true;
  }
  workers_->wake.notify_all();
  for (std::thread& thread : workers_->threads) thread.join();
}

void ThreadPool::dispatch(int tasks, void (*work)(void*, int), void* context) {
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].next.store(first_task(tasks, thread), std::memory_order_relaxed);
    shares_[thread].end = first_task(tasks, thread + 1);
  }
  if (tasks <= 1 || threads() == 1) return work(context, 0);
  work_ = work;
  context_ = context;
  ++job_;
  if (sleeping_ > 0 && process_id() == owner_) {
    std::lock_guard lock(workers_->mutex);
    workers_->wake.notify_all();
  }
  work(context, 0);
  ++job_;
  for (int pauses = 1; entered_ > 0; ++pauses) {
    pause_briefly();
    if (pauses % (16 * kPausesPerCheck) == 0) {
      if (process_id() != owner_) return;
      std::this_thread::yield();
    }
  }
}

uint64_t ThreadPool::await_job(uint64_t last) {
  auto deadline = std::chrono::steady_clock::time_point::max();
  for (int pauses = 1;; ++pauses) {
    const uint64_t job = job_;
    if ((job % 2 && job != last) || stopping_) return job;
    pause_briefly();
    if (pauses % kPausesPerCheck) continue;
    const auto now = std::chrono::steady_clock::now();
    if (pauses == kPausesPerCheck) deadline = now + kSpinTime;
    if (now < deadline) continue;
    std::unique_lock lock(workers_->mutex);
    ++sleeping_;
    workers_->wake.wait(lock, [&] { return job_ != job || stopping_; });
    --sleeping_;
    pauses = 0;
  }
}

void ThreadPool::serve(int thread) {
  for (uint64_t job = await_job(0); !stopping_; job = await_job(job)) {
    ++entered_;
    if (job_ == job) work_(context_, thread);
    --entered_;
  }
}

}  // namespace tilefill
