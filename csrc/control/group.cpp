#include "control/group.h"

#include <stdexcept>
#include <system_error>
#include <thread>

namespace mixcomm {

Group::Group(std::shared_ptr<ControlMesh> mesh, uint64_t id, std::vector<int> world_ranks, int rank,
             Seconds timeout, const Group* parent)
    : channel_(mesh, id, std::move(world_ranks), rank),
      recorder_(id, size(), parent ? &parent->recorder_ : nullptr),
      waits_(history_, parent ? parent->waits_.caller() : pthread_self()),
      watchdog_(*this, timeout) {
  try {
    ProgressThread::without_gil().start("mixcomm-poll");
    ProgressThread::with_gil().start("mixcomm-poll-py");
    WorkerPool::instance().start();
    mesh->attach(id, *this);
  } catch (const std::system_error& error) {
    abort(std::string("cannot start a thread (see ulimit -u, -v and -n): ") + error.what());
    raise();
  }
  if (const auto trace = parent ? parent->recorder_.trace() : nullptr) trace_to(trace);
}

Group::~Group() { leave(); }

std::shared_ptr<Group> Group::make_child(uint64_t id, std::vector<int> world_ranks, int rank,
                                         std::optional<Seconds> timeout) const {
  std::shared_ptr<ControlMesh> mesh = channel_.mesh();
  if (!mesh) throw std::logic_error("the parent communicator is closed");
  return make_fork_safe<Group>(std::move(mesh), id, std::move(world_ranks), rank,
                               timeout.value_or(watchdog_.timeout()), this);
}

std::shared_ptr<Group> Group::make_successor(std::vector<int> world_ranks, int rank) const {
  auto next =
      make_child(ControlMesh::successor_of(channel_.id()), std::move(world_ranks), rank, {});
  next->recorder_.log().parent = recorder_.log().parent;  // Else each call would walk all the old.
  return next;
}

void Group::abort(const std::string& reason) {
  fail({Failure::Cause::Aborted, {world_rank()}, name_ranks({world_rank()}) + " " + reason});
  failure_.mark_seen();
}

void Group::raise_mismatch(const Signature& mine, const Signature& theirs) {
  watchdog_.dispute(precedes(theirs.number, mine.number) ? theirs.number : mine.number);
  failure_.await([] { return false; });
  raise();
}

void Group::fail_for_mismatch(const Failure& mismatch) {
  constexpr Seconds kPause{0.001};
  watchdog_.report(mismatch);
  for (const Deadline deadline(2 * Watchdog::kCallSiteTime); !failed() && !deadline.passed();) {
    std::this_thread::sleep_for(kPause);
  }
  fail(mismatch);
}

void Group::enter(Signature& signature) {
  check();
  history_.add(signature);
  if (signature.rejected) return;
  if (membership_.anyone_closing()) {
    fail_if_peer_lost(signature);
    check();
  }
  waits_.begin_collective();
  deferred_calls_.expedite_peers_if_waiting();
}

void Group::leave() {
  if (!channel_.mesh()) return;
  membership_.announce_left();
  if (failed() && failure_.cause().cause == Failure::Cause::Died) {
    for (int dead : failure_.cause().ranks) channel_.mesh()->note_death(dead);
  }
  if (const auto trace = recorder_.trace()) trace->note_load();
  recorder_.note("closed");
  recorder_.trace_to(nullptr);
  failure_.close();
  channel_.close();
}

void Group::set_logging(bool on) {
  recorder_.log().on = on;
  if (const auto mesh = channel_.mesh(); mesh && on) mesh->clock_sync().start(nullptr);
}

void Group::trace_to(std::shared_ptr<Trace> trace) {
  recorder_.trace_to(trace);
  std::string members;
  for (int rank : world_ranks()) members += std::to_string(rank) + " ";
  recorder_.note("members", members);
  if (const auto mesh = channel_.mesh()) mesh->clock_sync().start(trace);
}

std::vector<ClockSync::Reading> Group::clock_readings() {
  const auto mesh = channel_.mesh();
  return mesh ? mesh->clock_sync().readings() : std::vector<ClockSync::Reading>();
}

void Group::on_frame(int world_rank, Frame frame) {
  const int from = channel_.rank_of(world_rank);
  if (from < 0) return;
  switch (frame.type) {
    using enum Frame::Type;
      // clang-format off
    case Message:
    case KeyValue:   return messenger_.on_frame(from, std::move(frame));
    case Failure:    return failure_.on_frame(frame.payload);
    case Question:
    case Answer:
    case CallSite:
    case Survey:     return watchdog_.on_frame(from, std::move(frame));
    case Probe:      return deadlock_detector_.on_frame(frame);
    case Deferred:
    case Expedite:   return deferred_calls_.on_frame(from, frame);
    case CountQuery:
    case Receipt:    return flow_.on_frame(from, frame);
    case Vote:
    case Dismissal:  return tell_votes(from, frame);
    case Closing:    return membership_.on_frame(from, frame);
    case Left:       membership_.on_frame(from, frame); return tell_votes(from, frame);
      // clang-format on
  }
}

void Group::on_disconnect(int world_rank, LinkEnd end) {
  const int rank = channel_.rank_of(world_rank);
  if (rank < 0) return;
  membership_.on_disconnect(rank, end);
  for (Vote& vote : votes_) vote.on_disconnect(rank, end);
}

void Group::tell_votes(int from, const Frame& frame) {
  for (Vote& vote : votes_) vote.on_frame(from, frame);
}

void Group::on_tick(Seconds elapsed) {
  if (const auto wait = membership_.anyone_closing() ? waits_.collective() : std::nullopt) {
    fail_if_peer_lost(wait->call);
  }
  membership_.fail_if_silent();
  deferred_calls_.expedite_peers_if_waiting();
  watchdog_.tick(elapsed);
  deadlock_detector_.tick(elapsed);
}

void Group::refuse(const char* reason) const {
  throw Failed({Failure::Cause::Other, {world_rank()}, std::string("the communicator ") + reason});
}

void Group::fail_if_peer_lost(const Signature& call) {
  membership_.fail_if_peer_lost({.kind = Dependency::Kind::Collective, .number = call.number},
                                [&] { return call.describe(); });
}

}  // namespace mixcomm
