#include "control/group.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <stdexcept>
#include <system_error>

#include "control/interrupts.h"
#include "control/wire.h"

namespace mixcomm {
namespace {

// How long an uncancellable call gets to end by itself after the group has failed.
constexpr Seconds kLastChance{0.5};

std::string encode(const Failure& failure) {
  std::string bytes = to_wire(failure.kind) + to_wire(static_cast<uint32_t>(failure.ranks.size()));
  for (int rank : failure.ranks) bytes += to_wire(rank);
  return bytes + failure.message;
}

Failure decode_failure(std::string_view bytes) {
  Failure failure;
  failure.kind = take<Failure::Kind>(bytes).value_or(Failure::Kind::Other);
  for (uint32_t left = take<uint32_t>(bytes).value_or(0); left > 0; --left) {
    const std::optional<int> rank = take<int>(bytes);
    if (!rank) break;
    failure.ranks.push_back(*rank);
  }
  failure.message = bytes;
  return failure;
}

}  // namespace

Group::TransferWatch::TransferWatch(Group& group, StalledTransfer transfer) : group_(group) {
  std::lock_guard lock(group.mutex_);
  id_ = group.next_transfer_id_++;
  group.stalled_transfers_[id_] = std::move(transfer);
}

Group::TransferWatch::~TransferWatch() {
  std::lock_guard lock(group_.mutex_);
  group_.stalled_transfers_.erase(id_);
}

Group::Group(std::shared_ptr<ControlMesh> mesh, uint64_t id, std::vector<int> world_ranks, int rank,
             Seconds timeout, const Group* parent)
    : id_(id),
      world_ranks_(std::move(world_ranks)),
      rank_(rank),
      timeout_(timeout),
      recorder_(id, size(), parent ? &parent->recorder_ : nullptr),
      mesh_(mesh),
      peers_(world_ranks_.size()),
      watchdog_(*this, timeout) {
  try {
    mesh->attach(id_, *this);
  } catch (const std::system_error& error) {
    abort(std::string("cannot start a thread (see ulimit -u, -v and -n): ") + error.what());
    raise();
  }
  if (const auto trace = parent ? parent->recorder_.trace() : nullptr) trace_to(trace);
}

Group::~Group() { leave(); }

std::shared_ptr<Group> Group::make_child(uint64_t id, std::vector<int> world_ranks, int rank,
                                         std::optional<Seconds> timeout) const {
  std::shared_ptr<ControlMesh> shared = mesh();
  if (!shared) throw std::logic_error("the parent communicator is closed");
  return make_fork_safe<Group>(std::move(shared), id, std::move(world_ranks), rank,
                               timeout.value_or(timeout_), this);
}

void Group::set_logging(bool on) {
  recorder_.log().on = on;
  if (const auto shared = mesh(); shared && on) shared->clock_sync().start(nullptr);
}

void Group::trace_to(std::shared_ptr<Trace> trace) {
  recorder_.trace_to(trace);
  std::string members;
  for (int rank : world_ranks_) members += std::to_string(rank) + " ";
  recorder_.note("members", members);
  if (const auto shared = mesh()) shared->clock_sync().start(trace);
}

std::vector<ClockSync::Reading> Group::clock_readings() {
  const auto shared = mesh();
  return shared ? shared->clock_sync().readings() : std::vector<ClockSync::Reading>();
}

void Group::set_uncancellable(bool uncancellable) {
  thread_local const bool is_main = gettid() == getpid();
  interrupts_before_.store(uncancellable && is_main ? int64_t{interrupts} : -1,
                           std::memory_order_relaxed);
  uncancellable_.store(uncancellable, std::memory_order_relaxed);
}

void Group::enter(Signature& signature) {
  check();
  history_.add(signature);
  if (signature.rejected) return;
  if (anyone_closing_.load(std::memory_order_relaxed)) {
    fail_if_peer_left(signature);
    check();
  }
  watch_last_call();
}

void Group::send_note(int to, Note note) {
  send(to, {Frame::Type::Note, to_wire(history_.last()) + note.bytes, std::move(note.attachment)});
}

template <class Ready>
void Group::await_news(Ready ready) {
  const auto ready_under_lock = [&] {
    std::lock_guard lock(mutex_);
    return ready();
  };
  while (!news_.sleep_unless(ready_under_lock, kCheckInterval)) {
    check();
    check_signals();
  }
}

void Group::post_notice(const std::string& key, const std::string& value) {
  send_to_peers(Frame::Type::Notice, to_wire(key.size()) + key + value);
  std::lock_guard lock(mutex_);
  notices_[key] = value;
  news_.ring();
}

std::optional<std::string> Group::read_notice(const std::string& key, bool wait) {
  std::optional<std::string> value;
  await_news([&] {
    if (const auto found = notices_.find(key); found != notices_.end()) value = found->second;
    return value || !wait;
  });
  return value;
}

Group::Note Group::receive_note(int from) {
  std::optional<Frame> frame;
  await_news([&] {
    std::deque<Frame>& notes = peers_[from].notes;
    if (notes.empty()) return false;
    frame = std::move(notes.front());
    notes.pop_front();
    return true;
  });
  std::string_view bytes = frame->payload;
  const Signature mine = history_.last(), theirs = take<Signature>(bytes).value_or(Signature{});
  if (theirs != mine) raise_mismatch(mine, theirs);
  return {std::string(bytes), std::move(frame->attachment)};
}

void Group::raise() {
  std::lock_guard lock(mutex_);
  failure_raised_ = true;
  throw *failure_;
}

void Group::refuse(const char* reason) const {
  throw Failed({Failure::Kind::Other, {world_rank()}, std::string("the communicator ") + reason});
}

void Group::abort(const std::string& reason) {
  fail({Failure::Kind::Other, {world_rank()}, name_ranks({world_rank()}) + " " + reason});
  std::lock_guard lock(mutex_);
  failure_->mark_seen();
}

void Group::raise_mismatch(const Signature& mine, const Signature& theirs) {
  {
    std::lock_guard lock(mutex_);
    disputed_ = precedes(theirs.number, mine.number) ? theirs.number : mine.number;
    if (mesh_) mesh_->hurry();
  }
  while (!news_.sleep_unless([&] { return failed(); }, kCheckInterval)) check_signals();
  raise();
}

std::optional<Failed> Group::unseen_failure() {
  std::lock_guard lock(mutex_);
  if (!failure_ || failure_->seen()) return std::nullopt;
  // A rank that only sent cannot tell whether a mismatch concerned its message.
  const bool concerns_us = failure_raised_ || failure_->failure().kind == Failure::Kind::Mismatch;
  return concerns_us ? failure_ : std::nullopt;
}

void Group::announce_closing() {
  if (peers_[rank_].presence.exchange(Presence::Closing) == Presence::Closing) return;
  pass_on_failure();
  send_to_peers(Frame::Type::Closing, to_wire(history_.position_at(history_.next() - 1)));
}

void Group::leave() {
  const std::shared_ptr<ControlMesh> shared = mesh();
  if (!shared) return;
  announce_closing();
  send_to_peers(Frame::Type::Left, {});
  recorder_.note("closed");
  recorder_.trace_to(nullptr);
  record({Failure::Kind::Other, {world_rank()}, "the communicator is closed"}, false);
  shared->detach(id_);
  std::lock_guard lock(mutex_);
  mesh_.reset();
}

void Group::on_frame(int world_rank, Frame frame) {
  const int from = find(world_rank);
  if (from < 0) return;
  Peer& peer = peers_[from];
  std::string_view payload = frame.payload;
  switch (frame.type) {
    case Frame::Type::Note: {
      std::lock_guard lock(mutex_);
      peer.notes.push_back(std::move(frame));
      news_.ring();
      break;
    }
    case Frame::Type::Notice:
      if (const auto length = take<size_t>(payload); length && *length <= payload.size()) {
        std::lock_guard lock(mutex_);
        notices_[std::string(payload.substr(0, *length))] = payload.substr(*length);
        news_.ring();
      }
      break;
    case Frame::Type::Failure:
      record(decode_failure(payload), false);
      break;
    case Frame::Type::Question:
      if (const auto question = take<Question>(payload)) answer(from, *question);
      break;
    case Frame::Type::Place:
      watchdog_.hear_place(from, std::move(frame.payload));
      break;
    case Frame::Type::Answer:
      if (const auto position = take<Position>(payload)) watchdog_.hear(from, *position);
      break;
    case Frame::Type::Closing:
      if (const auto position = take<Position>(payload)) {
        std::lock_guard lock(mutex_);
        peer.final_position = *position;
        peer.presence = Presence::Closing;
        anyone_closing_ = true;
      }
      break;
    case Frame::Type::Left:
      peer.presence = Presence::Left;
      break;
  }
}

void Group::on_disconnect(int world_rank) {
  const int rank = find(world_rank);
  if (rank < 0 || presence(rank) == Presence::Left) return;
  fail({Failure::Kind::PeerLost,
        {world_rank},
        name_ranks({world_rank}) +
            " died: it was killed, crashed or lost its connection, without closing"});
}

void Group::on_tick(Seconds elapsed) {
  if (failed()) return end_process_if_stuck(elapsed);
  if (const int64_t before = interrupts_before_; before >= 0 && before != interrupts) {
    return abort("was interrupted by Ctrl-C");
  }
  tell_place();
  // Read in this order, `call` is the watched one if the id has not changed meanwhile.
  const uint64_t watched = watched_.load(std::memory_order_acquire);
  const Signature call = history_.last();
  std::optional<Watchdog::Wait> wait;
  if (watched != 0 && watched == watched_.load(std::memory_order_acquire)) {
    if (anyone_closing_) fail_if_peer_left(call);
    wait = {watched, call, std::nullopt};
  }
  std::unique_lock lock(mutex_);
  if (!wait && !stalled_transfers_.empty()) {
    const auto& [id, oldest] = *stalled_transfers_.begin();
    wait = {id, call, oldest};
  }
  const std::optional<uint32_t> disputed = disputed_;
  lock.unlock();
  watchdog_.tick(elapsed, wait, disputed);
}

bool Group::is_waiting() const {
  std::lock_guard lock(mutex_);
  return watched_ != 0 || !stalled_transfers_.empty();
}

void Group::end_process_if_stuck(Seconds elapsed) {
  if (!uncancellable_) return;
  if (stuck_for_ < kLastChance) return void(stuck_for_ += elapsed);
  // Else the peers would blame this rank for dying. `failure_` is never set twice.
  pass_on_failure();
  mesh()->fail_all(failure_->failure());
  std::fprintf(stderr,
               "mixcomm: %s: %s\nmixcomm: rank %d is in %s, which cannot be cancelled, so it ends "
               "the job\n",
               failure_->failure().error_class(), failure_->what(), world_rank(),
               history_.last().describe().c_str());
  _exit(1);
}

// This rank, and those that have left, answer without a message.
void Group::ask(int rank, Question question) {
  if (rank == rank_) return answer(rank, question);
  if (presence(rank) != Presence::Left)
    return send(rank, {Frame::Type::Question, to_wire(question)});
  Position position = peers_[rank].final_position;
  position.question = question.id;
  watchdog_.hear(rank, position);
  watchdog_.hear_place(rank, {});
}

void Group::answer(int rank, Question question) {
  Position position = history_.position_at(question.number);
  position.question = question.id;
  position.is_waiting = mesh()->anyone_waits();
  if (rank == rank_) {
    watchdog_.hear(rank, position);
  } else {
    send(rank, {Frame::Type::Answer, to_wire(position)});
  }
  if (!question.wants_place || std::ranges::count(want_place_, rank)) return;
  want_place_.push_back(rank);
  sampler_.start(caller_);
}

void Group::tell_place() {
  const std::optional<std::string> place = sampler_.take();
  if (!place) return;
  for (int rank : std::exchange(want_place_, {})) {
    rank == rank_ ? watchdog_.hear_place(rank, *place) : send(rank, {Frame::Type::Place, *place});
  }
}

void Group::record(Failure failure, bool tell_peers) {
  const std::string encoded = encode(failure);
  std::lock_guard lock(mutex_);
  if (failure_) return;
  recorder_.note("failure", failure.error_class() + (": " + failure.message));
  failure_.emplace(std::move(failure));
  // The peers are told first, so that they hear the cause before they see this rank go.
  for (int peer = 0; tell_peers && mesh_ && peer < size(); ++peer) {
    mesh_->send(world_ranks_[peer], id_, {Frame::Type::Failure, encoded});
  }
  failed_.store(true, std::memory_order_release);
  news_.ring();
}

// A peer may hear that this rank goes before it hears why from the rank that found out.
void Group::pass_on_failure() {
  if (failed()) send_to_peers(Frame::Type::Failure, encode(failure_->failure()));
}

void Group::fail_if_peer_left(const Signature& call) {
  std::vector<int> gone;
  {
    std::lock_guard lock(mutex_);
    for (int rank = 0; rank < size(); ++rank) {
      if (rank == rank_ || presence(rank) == Presence::Here) continue;
      if (!peers_[rank].final_position.has_entered(call.number)) gone.push_back(world_ranks_[rank]);
    }
  }
  if (gone.empty()) return;
  fail({Failure::Kind::PeerLost, gone,
        name_ranks(gone) + " exited or closed the communicator without making call " +
            std::to_string(call.number) + ", " + call.describe()});
}

void Group::send(int to, Frame frame) {
  std::lock_guard lock(mutex_);
  if (mesh_) mesh_->send(world_ranks_[to], id_, std::move(frame));
}

void Group::send_to_peers(Frame::Type type, const std::string& payload) {
  for (int peer = 0; peer < size(); ++peer) send(peer, {type, payload});
}

std::shared_ptr<ControlMesh> Group::mesh() const {
  std::lock_guard lock(mutex_);
  return mesh_;
}

int Group::find(int world_rank) const {
  const auto found = std::ranges::find(world_ranks_, world_rank);
  return found == world_ranks_.end() ? -1 : static_cast<int>(found - world_ranks_.begin());
}

}  // namespace mixcomm
