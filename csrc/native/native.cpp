#include "native/native.h"

#include <algorithm>

namespace mixcomm {

class Native::TransferWork final : public Work {
 public:
  TransferWork(std::shared_ptr<Native> native, std::shared_ptr<Courier::Batch> batch)
      : native_(std::move(native)), batch_(std::move(batch)) {}

  bool is_completed() override {
    native_->group_->refuse_forked_child();
    return native_->courier_.is_completed(*batch_);
  }
  bool wait(std::optional<Seconds> limit) override {
    native_->group_->refuse_forked_child();
    native_->group_->note_caller();
    return native_->courier_.wait(*batch_, limit);
  }
  std::optional<int> sender() const override {
    const auto receive = std::ranges::find(*batch_, false, &Transfer::sending);
    return receive == batch_->end() ? std::nullopt : std::optional(receive->peer);
  }

 private:
  std::shared_ptr<Native> native_;
  std::shared_ptr<Courier::Batch> batch_;
};

Native::Native(BackendId id, std::shared_ptr<Group> group, Layout layout,
               std::optional<int> memory_fd, bool crowded, std::unique_ptr<Switchboard> switchboard)
    : Backend(id),
      group_(std::move(group)),
      layout_(std::move(layout)),
      switchboard_(std::move(switchboard)),
      local_size_(layout_.neighbours(group_->rank()).size()),
      memory_(memory_fd, bytes_for(local_size_)),
      board_(memory_.data(), *group_, layout_, crowded),
      courier_(memory_.data() + Board::bytes_for(local_size_), *group_, layout_, switchboard_.get(),
               crowded) {
  if (switchboard_) network_.emplace(*group_, layout_, board_, *switchboard_);
}

void Native::run(const FlatCall& flat) {
  network_ ? network_->run(flat) : board_.run(Stage::of(flat, local_size_), flat.call.signature);
}

void Native::flush() {
  courier_.flush();
  if (is_confirmed()) return;
  group_->watch_last_call();
  board_.confirm_last_call();
  group_->exit();
}

void Native::stop() {
  courier_.stop();
  if (network_) {
    network_->close();
    switchboard_->close();
  }
  memory_.release();
}

std::shared_ptr<Work> Native::post(Courier::Batch batch, bool unattended) {
  group_->refuse_if_unusable();
  for (Transfer& transfer : batch) {
    // A tensor may be sent and received into by one exchange.
    const auto overwrites_it = [&](const Transfer& other) {
      return !other.sending && other.buffer.overlaps(transfer.buffer);
    };
    transfer.flat = transfer.sending ? Flat::for_reading(transfer.buffer,
                                                         std::ranges::any_of(batch, overwrites_it))
                                     : Flat::for_writing(transfer.buffer);
    count(transfer.sending ? Op::Send : Op::Recv, transfer.buffer.bytes());
    transfer.entry = group_->journal().begin_transfer(transfer.sending, id(), transfer.buffer,
                                                      transfer.peer, transfer.tag);
  }
  auto shared = std::make_shared<Courier::Batch>(std::move(batch));
  courier_.post(shared, unattended);
  return std::make_shared<TransferWork>(shared_from_this(), std::move(shared));
}

}  // namespace mixcomm
