// A child that is forked while another thread holds a mutex would wait for it for ever. This one refuses instead.
#pragma once

#include <atomic>
#include <mutex>
#include <stdexcept>

#include "platform.h"

namespace tilefill {

class ForkAwareMutex {
 public:
  void lock() {
    const long process = process_id();
    // Read in this order, users with another process's id can only be threads that the fork left behind.
    if (users_ > 0 && process_ != process) {
      throw std::runtime_error("this process was forked during a pass; load the model again");
    }
    process_ = process;
    ++users_;
    mutex_.lock();
  }

  void unlock() {
    mutex_.unlock();
    --users_;
  }

 private:
  std::mutex mutex_;
  std::atomic<int> users_{0};
  std::atomic<long> process_{0};
};

}  // namespace tilefill
