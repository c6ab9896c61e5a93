#include "control/deadlock.h"

#include <random>

#include "control/group.h"
#include "control/wire.h"
#include "core/progress.h"

namespace mixcomm {
namespace {

constexpr Seconds kProbeEvery{0.5};
// Ranks are looked at one after another, and data may be on its way, so one cycle proves nothing.
constexpr int kCyclesInARow = 4;
constexpr size_t kMostRemembered = 256;
// Set in a token once the wait has lasted for half the timeout.
constexpr uint64_t kOverdue = 1;

// As of the previous call, since the control thread cannot wait for the answer.
bool had_threads() {
  static std::atomic<bool> latest = true;
  ProgressThread::with_gil().add([] { return latest = program_has_threads(), std::nullopt; });
  return latest;
}

}  // namespace

void DeadlockDetector::tick(Seconds elapsed) {
  const std::optional<Wait> wait = enabled_ ? group_.waits().blocking(std::nullopt) : std::nullopt;
  if (!wait) return;
  if (wait->id != std::exchange(wait_id_, wait->id)) {
    waited_ = since_probe_ = {};
    cycles_ = 0;
    return token_.reset();
  }
  waited_ += elapsed;
  if ((since_probe_ += elapsed) < kProbeEvery) return;
  since_probe_ = {};
  if (token_) cycles_ = 0;
  std::random_device random;
  token_ = (uint64_t{random()} << 32 | random()) & ~kOverdue;
  if (waited_ > group_.watchdog().timeout() / 2) *token_ |= kOverdue;
  send(*wait, *token_);
}

void DeadlockDetector::on_frame(const Frame& frame) {
  std::string_view payload = frame.payload;
  const std::optional<Probe> probe = take<Probe>(payload);
  if (!probe || group_.failed()) return;
  const bool may_come = probe->is_transfer ? group_.flow().pending_transfers > 0
                                           : precedes(probe->number, group_.history().next()) ||
                                                 group_.waits().collective();
  if (may_come || (!(probe->token & kOverdue) && had_threads())) return;
  ControlMesh::relay_probe(group_.waits().caller(), probe->token);
}

void DeadlockDetector::relay(pthread_t blocked, uint64_t token) {
  const std::optional<Wait> wait = group_.waits().blocking(blocked);
  if (!wait || std::ranges::count(relayed_, token)) return;
  if (relayed_.size() == kMostRemembered) relayed_.pop_front();
  relayed_.push_back(token);
  if (token != token_) return send(*wait, token);
  token_.reset();
  if (++cycles_ < kCyclesInARow) return;

  std::vector<int> peers = awaited(*wait);
  for (int& peer : peers) peer = group_.world_ranks()[peer];
  const std::string me = name_ranks({group_.world_rank()});
  const std::string call = wait->transfer ? wait->transfer->description : wait->call.describe();
  group_.fail({Failure::Cause::Other,
               {group_.world_rank()},
               "deadlock: " + me + " is closing the communicator with " + call +
                   " in flight. That needs " + name_ranks(peers) + ", while " + me +
                   " is itself awaited in a call that it has not made"});
}

std::vector<int> DeadlockDetector::awaited(const Wait& wait) const {
  if (!wait.transfer) return group_.watchdog().absent_from(wait.call.number);
  if (wait.transfer->collective) return wait.transfer->peers;
  // A receive from any source needs none of them in particular.
  return wait.transfer->peers.size() == 1 ? wait.transfer->peers : std::vector<int>();
}

void DeadlockDetector::send(const Wait& wait, uint64_t token) {
  const std::optional<uint32_t> number =
      wait.transfer ? wait.transfer->collective : wait.call.number;
  const Probe probe{token, number.value_or(0), !number};
  for (int peer : awaited(wait)) group_.channel().send(peer, {Frame::Type::Probe, to_wire(probe)});
}

}  // namespace mixcomm
