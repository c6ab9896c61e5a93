#include "control/vote.h"

#include "control/wire.h"

namespace mixcomm {
namespace {

using Status = Consensus::Status;

// The live ranks follow it, a bit each, and then the lock's members.
struct Header {
  Status::Stage stage;
  uint8_t vote, unanimous;
};

std::string encode(const Status& status) {
  RankSet bits = status.live;
  if (status.lock)
    bits.insert(bits.end(), status.lock->members.begin(), status.lock->members.end());
  std::string bytes((bits.size() + 7) / 8, '\0');
  for (size_t i = 0; i < bits.size(); ++i) bytes[i / 8] |= static_cast<char>(bits[i] << (i % 8));
  return to_wire(Header{status.stage, status.vote, status.lock && status.lock->unanimous}) + bytes;
}

std::optional<Status> decode(std::string_view bytes, size_t size) {
  const std::optional<Header> header = take<Header>(bytes);
  if (!header || header->stage > Status::Stage::Decided) return std::nullopt;
  const bool has_lock = header->stage != Status::Stage::Voted;
  if (bytes.size() != (size * (1 + has_lock) + 7) / 8) return std::nullopt;
  const auto ranks_from = [&](size_t first) {
    RankSet ranks(size);
    for (size_t i = first; i < first + size; ++i) ranks[i - first] = (bytes[i / 8] >> (i % 8)) & 1;
    return ranks;
  };
  Status status{header->stage, header->vote != 0, ranks_from(0), std::nullopt};
  if (has_lock) status.lock = {ranks_from(size), header->unanimous != 0};
  return status;
}

std::vector<int> list_of(const RankSet& set) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(set); ++rank) {
    if (set[rank]) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

Vote::Vote(ControlChannel& channel, Subject subject) : channel_(channel), subject_(subject) {}

template <class Change>
void Vote::apply(Change change) {
  std::lock_guard lock(mutex_);
  if (!consensus_) consensus_.emplace(channel_.rank(), channel_.size());
  change(*consensus_);
  for (const Status& status : consensus_->take_outbox()) {
    channel_.send_to_peers(Frame::Type::Vote, to_wire(subject_) + encode(status));
  }
  if (consensus_->outcome()) news_.ring();
}

void Vote::cast(const std::vector<int>& voters, bool yes) {
  RankSet set(channel_.size());
  for (int rank : voters) set.at(rank) = true;
  apply([&](Consensus& consensus) { consensus.start(set, yes); });
}

void Vote::suspect(int rank) {
  apply([&](Consensus& consensus) { consensus.suspect(rank); });
}

void Vote::dismiss(int rank) {
  channel_.send(rank, {Frame::Type::Dismissal, to_wire(subject_)});
  suspect(rank);
}

void Vote::note_death(int rank) {
  apply([&](Consensus& consensus) { consensus.note_death(rank); });
}

void Vote::withdraw() {
  apply([](Consensus& consensus) { consensus.withdraw(); });
}

Vote::Tally Vote::wait(Seconds limit) {
  const auto is_decided = [&] {
    std::lock_guard lock(mutex_);
    return consensus_.value().outcome().has_value();
  };
  news_.sleep_unless(is_decided, limit);
  std::lock_guard lock(mutex_);
  return tally();
}

void Vote::on_frame(int from, const Frame& frame) {
  if (frame.type == Frame::Type::Left) return note_death(from);
  std::string_view payload = frame.payload;
  if (take<Subject>(payload) != subject_) return;
  if (frame.type == Frame::Type::Dismissal) {
    apply([](Consensus& consensus) {
      if (!consensus.has_started()) consensus.withdraw();
    });
  } else if (std::optional<Status> status = decode(payload, channel_.size())) {
    apply([&](Consensus& consensus) { consensus.receive(from, std::move(*status)); });
  }
}

void Vote::on_disconnect(int rank, LinkEnd end) {
  end == LinkEnd::Closed ? note_death(rank) : suspect(rank);
}

Vote::Tally Vote::tally() const {
  Tally tally;
  if (const auto& outcome = consensus_->outcome()) {
    tally.members = list_of(outcome->members);
    tally.unanimous = outcome->unanimous;
  }
  tally.has_withdrawn = consensus_->has_withdrawn();
  tally.has_quorum = consensus_->has_quorum();
  tally.live = list_of(consensus_->status().live);
  for (int rank : tally.live) {
    if (rank != channel_.rank() && !consensus_->peers()[rank].status) tally.absent.push_back(rank);
  }
  return tally;
}

}  // namespace mixcomm
