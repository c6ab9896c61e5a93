#include "native/native.h"

namespace mixcomm {

Native::Native(BackendId id, std::shared_ptr<Group> group, Layout layout,
               std::optional<int> memory_fd, bool oversubscribed,
               std::shared_ptr<Transport> transport)
    : Backend(id, std::move(group), Envelope::kEagerLimit),
      layout_(std::move(layout)),
      transport_(std::move(transport)),
      use_(transport_->use()),
      endpoint_(layout_.hosts() > 1 ? new TcpEndpoint(*group_, id, transport_->streams())
                                    : nullptr),
      local_size_(layout_.neighbours(group_->rank()).size()),
      memory_(memory_fd, bytes_for(local_size_)),
      heaps_(memory_.data() + bytes_for(local_size_) - HostHeaps::bytes_for(local_size_),
             layout_.local_rank(group_->rank()), local_size_),
      shm_(memory_.data(), heaps_, *group_, layout_, oversubscribed),
      p2p_(*transport_, heaps_, *group_, layout_, endpoint_.get(), oversubscribed) {
  if (memory_fd) require_size(*memory_fd, memory_.bytes());
  if (endpoint_) network_.emplace(*group_, layout_, shm_, *transport_, *endpoint_);
}

void Native::run(const FlatCall& flat) {
  network_ ? network_->run(flat) : shm_.run(Stage::of(flat, local_size_), flat.call.signature);
}

void Native::flush() {
  p2p_.flush();
  if (is_confirmed()) return;
  group_->waits().begin_collective();
  network_ ? network_->confirm_last_call() : shm_.confirm_last_call();
  group_->waits().end_collective();
}

void Native::stop() {
  p2p_.stop();
  if (network_) network_->close();
  use_.reset();
  heaps_.close();
  memory_.release();
}

std::shared_ptr<Request> Native::post(std::vector<Transfer> transfers, bool async) {
  begin_on_host(transfers, async);
  return p2p_.post(shared_from_this(), std::move(transfers), async);
}

int Native::run_transfer(Transfer& transfer) {
  begin_on_host({&transfer, 1}, false);
  if (p2p_.try_at_once(transfer)) return transfer.peer;
  return post_and_wait(transfer, [&](auto transfers) {
    return p2p_.post(shared_from_this(), std::move(transfers), false);
  });
}

}  // namespace mixcomm
