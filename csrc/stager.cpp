#include "stager.h"

#include "require.h"

namespace tilefill {

Stager::Stager(std::shared_ptr<DirectFile> file, std::vector<Transfer> transfers, std::shared_ptr<void> owner,
               bool overlap)
    : file_(std::move(file)), transfers_(std::move(transfers)), owner_(std::move(owner)), overlap_(overlap) {
  int previous = -1;
  for (const Transfer& transfer : transfers_) {
    require(transfer.first_op > previous && transfer.last_op >= transfer.first_op, "transfers must be in op order");
    previous = transfer.last_op;
  }
  loader_->thread = std::thread(&Stager::serve, this);
}

Stager::~Stager() {
  // A forked child has no loader, and would wait for it for ever.
  if (process_id() != process_) {
    static_cast<void>(loader_.release());
    return;
  }
  {
    std::lock_guard lock(loader_->mutex);
    stopping_ = true;
  }
  loader_->changed.notify_all();
  loader_->thread.join();
}

void Stager::begin_pass() {
  if (process_id() != process_) throw std::runtime_error("a staged model cannot cross a fork; load it again");
  next_ = 0;
  for (int first = 0; overlap_ && first < kSlots && first < int(transfers_.size()); ++first) request(first);
}

void Stager::before(int op) {
  if (next_ == transfers_.size() || transfers_[next_].first_op != op) return;
  if (!overlap_) request(int(next_));
  std::unique_lock lock(loader_->mutex);
  const Slot& slot = slots_[next_ % kSlots];
  loader_->changed.wait(lock, [&] { return slot.ticket == 0; });
  if (slot.error) std::rethrow_exception(slot.error);
}

void Stager::after(int op) {
  if (next_ == transfers_.size() || transfers_[next_].last_op != op) return;
  // After its last transfer, a slot turns to its first one of the next pass.
  if (overlap_) request(int(next_ + kSlots < transfers_.size() ? next_ + kSlots : next_ % kSlots));
  ++next_;
}

void Stager::request(int transfer) {
  std::lock_guard lock(loader_->mutex);
  Slot& slot = slots_[transfer % kSlots];
  if (slot.transfer == transfer && !slot.error) return;
  slot = {transfer, ++tickets_, nullptr};
  loader_->changed.notify_all();
}

void Stager::serve() {
  std::unique_lock lock(loader_->mutex);
  while (true) {
    loader_->changed.wait(lock, [&] { return stopping_ || slots_[0].ticket || slots_[1].ticket; });
    if (stopping_) return;
    Slot& slot = slots_[!slots_[0].ticket || (slots_[1].ticket && slots_[1].ticket < slots_[0].ticket)];
    const Slot asked = slot;
    std::exception_ptr error;
    lock.unlock();
    try {
      for (const Read& read : transfers_[asked.transfer].reads) file_->read(read.offset, read.bytes, read.to);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (slot.ticket != asked.ticket) continue;  // the slot was wanted for something else meanwhile
    slot = {asked.transfer, 0, error};
    loader_->changed.notify_all();
  }
}

}  // namespace tilefill
