#include "native/native.h"

#include <algorithm>

namespace mixcomm {

class Native::TransferWork final : public Work {
 public:
  TransferWork(std::shared_ptr<Native> native, std::shared_ptr<P2pProgress::Batch> batch)
      : native_(std::move(native)), batch_(std::move(batch)) {}

  bool is_completed() override {
    native_->group_->refuse_forked_child();
    return native_->p2p_.is_completed(*batch_);
  }
  bool wait(std::optional<Seconds> limit) override {
    native_->group_->refuse_forked_child();
    native_->group_->note_caller();
    return native_->p2p_.wait(*batch_, limit);
  }
  std::optional<int> sender() const override {
    const auto receive = std::ranges::find(*batch_, false, &Transfer::sending);
    return receive == batch_->end() ? std::nullopt : std::optional(receive->peer);
  }

 private:
  std::shared_ptr<Native> native_;
  std::shared_ptr<P2pProgress::Batch> batch_;
};

Native::Native(BackendId id, std::shared_ptr<Group> group, Layout layout,
               std::optional<int> memory_fd, bool oversubscribed,
               std::unique_ptr<TcpConnector> connector)
    : Backend(id),
      group_(std::move(group)),
      layout_(std::move(layout)),
      connector_(std::move(connector)),
      local_size_(layout_.neighbours(group_->rank()).size()),
      memory_(memory_fd, bytes_for(local_size_)),
      shm_(memory_.data(), *group_, layout_, oversubscribed),
      p2p_(memory_.data() + ShmSegment::bytes_for(local_size_), *group_, layout_, connector_.get(),
           oversubscribed) {
  if (connector_) network_.emplace(*group_, layout_, shm_, *connector_);
}

void Native::run(const FlatCall& flat) {
  network_ ? network_->run(flat) : shm_.run(Stage::of(flat, local_size_), flat.call.signature);
}

void Native::flush() {
  p2p_.flush();
  if (is_confirmed()) return;
  group_->watch_last_call();
  shm_.confirm_last_call();
  group_->exit();
}

void Native::stop() {
  p2p_.stop();
  if (network_) {
    network_->close();
    connector_->close();
  }
  memory_.release();
}

std::shared_ptr<Work> Native::post(P2pProgress::Batch batch, bool async) {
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
    transfer.entry = group_->recorder().begin_transfer(transfer.sending, id(), transfer.buffer,
                                                       transfer.peer, transfer.tag);
  }
  auto shared = std::make_shared<P2pProgress::Batch>(std::move(batch));
  p2p_.post(shared, async);
  return std::make_shared<TransferWork>(shared_from_this(), std::move(shared));
}

}  // namespace mixcomm
