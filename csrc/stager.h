// A loader thread that fills one staging slot from the weight file while the kernels work on the other.
#pragma once

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "platform.h"

namespace tilefill {

struct Read {
  size_t offset, bytes;
  uint8_t* to;
};

// Transfer n fills slot n % 2, which the ops from first_op to last_op read.
struct Transfer {
  int first_op, last_op;
  std::vector<Read> reads;
};

class Stager {
 public:
  // `owner` keeps the slots alive. Without `overlap`, a transfer starts only when an op is waiting for it.
  Stager(std::shared_ptr<DirectFile> file, std::vector<Transfer> transfers, std::shared_ptr<void> owner, bool overlap);
  ~Stager();

  // The last pass may have stopped anywhere.
  void begin_pass();
  // Waits for any weights that the op needs. Throws ReadError.
  void before(int op);
  void after(int op);

 private:
  static constexpr int kSlots = 2;
  struct Slot {
    int transfer = -1;
    uint64_t ticket = 0;  // the order of requests; 0 once this one is served
    std::exception_ptr error;
  };
  struct Loader {
    std::mutex mutex;
    std::condition_variable changed;
    std::thread thread;
  };

  void request(int transfer);
  void serve();

  const std::shared_ptr<DirectFile> file_;
  const std::vector<Transfer> transfers_;
  const std::shared_ptr<void> owner_;
  const bool overlap_;
  const long process_ = process_id();
  size_t next_ = 0;
  Slot slots_[kSlots];
  uint64_t tickets_ = 0;
  bool stopping_ = false;
  std::unique_ptr<Loader> loader_ = std::make_unique<Loader>();
};

}  // namespace tilefill
