#include "runtime/transfer.h"

#include <algorithm>

#include "runtime/backend.h"

namespace mixcomm {

std::string Transfer::describe() const {
  return std::string(sending ? "send(" : "recv(") + describe_elements(buffer.dtype, buffer.count) +
         ", tag=" + std::to_string(tag) + ")";
}

Dependency Transfer::dependency(std::function<bool(int)> is_drained) const {
  using enum Dependency::Kind;
  return {sending ? Send : Receive, peer, 0, matched, std::move(is_drained)};
}

void Transfer::match(Group& group, int sender) {
  peer = sender;
  matched = true;
  group.flow().count_receive(sender, cost);
}

void Transfer::end(Group& group, bool succeeded) {
  if (std::exchange(ended, true)) return;
  if (succeeded && !sending) flat.write_back(buffer);
  if (!succeeded && sending) group.failure().mark_affected();
  if (entry) entry->end(succeeded ? Record::Outcome::Done : Record::Outcome::Failed, peer);
  --group.flow().pending_transfers;
}

int Backend::run_transfer(Transfer& transfer) {
  return post_and_wait(transfer, [&](auto transfers) { return post(std::move(transfers), false); });
}

void Backend::begin(std::span<Transfer> transfers, bool async) {
  group_->refuse_if_unusable();
  for (Transfer& transfer : transfers) {
    const size_t bytes = transfer.buffer.bytes();
    if (eager_limit_) transfer.cost = FlowControl::kOverhead + (bytes <= eager_limit_ ? bytes : 0);
    if (!transfer.sending) continue;
    try {
      transfer.eager = group_->flow().count_send(transfer.peer, transfer.cost);
    } catch (const Interrupt&) {
      group_->abort("was interrupted as it began " + transfer.describe());
      throw;
    }
    // An eager send would otherwise end at once, and be lost.
    if (group_->presence(transfer.peer) != Presence::Here &&
        group_->membership().fail_if_peer_lost(transfer.dependency(nullptr),
                                               [&] { return "the " + transfer.describe(); })) {
      group_->raise();
    }
  }
  for (Transfer& transfer : transfers) {
    count(transfer.sending ? Op::Send : Op::Recv, transfer.buffer.bytes());
    transfer.entry = group_->recorder().begin_transfer(transfer.sending, id(), transfer.buffer,
                                                       transfer.peer, transfer.tag, async);
  }
  group_->flow().pending_transfers += transfers.size();
}

void Backend::begin_on_host(std::span<Transfer> transfers, bool async) {
  for (Transfer& transfer : transfers) {
    // A tensor may be sent and received into by one exchange.
    const auto overwrites_it = [&](const Transfer& other) {
      return !other.sending && other.buffer.overlaps(transfer.buffer);
    };
    transfer.flat =
        transfer.sending
            ? Flat::for_reading(transfer.buffer, std::ranges::any_of(transfers, overwrites_it))
            : Flat::for_writing(transfer.buffer);
  }
  begin(transfers, async);
}

}  // namespace mixcomm
