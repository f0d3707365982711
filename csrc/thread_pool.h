// Persistent workers that share out numbered tasks. Which thread runs a task never affects its result.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace tilefill {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return int(shares_.size()); }
  // Where a thread's own share of the tasks begins. Shares are contiguous so that weights stream; a thread that
  // finishes its own helps with the others'.
  int first_task(int tasks, int thread) const { return int(int64_t(tasks) * thread / threads()); }

  // Calls task(index, thread) for each index in [0, tasks), and idle(thread) when a thread finds none left.
  // The caller works as thread 0. Neither function may throw.
  template <class Task, class Idle>
  void run(int tasks, Task task, Idle idle) {
    auto work = [&](int thread) {
      for (int i = 0; i < threads(); ++i) {
        Share& share = shares_[(thread + i) % threads()];
        while (share.next.load(std::memory_order_relaxed) < share.end) {
          const int index = share.next.fetch_add(1, std::memory_order_relaxed);
          if (index < share.end) task(index, thread);
        }
      }
      idle(thread);
    };
    dispatch(tasks, [](void* context, int thread) { (*static_cast<decltype(work)*>(context))(thread); }, &work);
  }

  template <class Task>
  void run(int tasks, Task task) {
    run(tasks, task, [](int) {});
  }

 private:
  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
  };
  struct Workers {
    std::mutex mutex;
    std::condition_variable wake;
    std::vector<std::thread> threads;
  };

  void dispatch(int tasks, void (*work)(void*, int), void* context);
  void serve(int thread);
  uint64_t await_job(uint64_t last);
  void stop();

  std::vector<Share> shares_;
  std::unique_ptr<Workers> workers_;
  long owner_;
  void (*work_)(void*, int) = nullptr;
  void* context_ = nullptr;
  // Odd while a job is open. The caller waits only for workers that entered, never for one that is descheduled
  // or asleep.
  alignas(128) std::atomic<uint64_t> job_{0};
  std::atomic<int> sleeping_{0};
  std::atomic<bool> stopping_{false};
  alignas(128) std::atomic<int> entered_{0};
};

}  // namespace tilefill
