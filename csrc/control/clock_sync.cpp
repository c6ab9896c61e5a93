#include "control/clock_sync.h"

#include <algorithm>

#include "control/wire.h"

namespace mixcomm {
namespace {

// The quickest of these round trips counts: it has spent the least time in queues.
constexpr int kPings = 8;
// Clocks that NTP does not steer drift by about 10 µs a second.
constexpr Seconds kShortestPeriod{5};
// Keeps rank 0's share of the work level in a large job.
constexpr Seconds kPeriodPerRank{0.05};
constexpr size_t kMostReadings = 256;
constexpr Seconds kLongestWait{1};

struct Pong {
  int64_t sent, answered;
};

void note(Trace& trace, const ClockSync::Reading& reading) {
  trace.note("clock", 0, std::to_string(reading.offset) + " " + std::to_string(reading.round_trip));
  trace.note_load();
}

}  // namespace

ClockSync::ClockSync(ControlMesh& mesh, int ranks)
    : mesh_(mesh), period_(std::max(kShortestPeriod, kPeriodPerRank * ranks)) {}

void ClockSync::start(const std::shared_ptr<Trace>& trace) {
  if (std::lock_guard lock(mutex_); trace && trace != trace_.lock()) {
    trace_ = trace;
    if (!readings_.empty()) note(*trace, readings_.back());  // The log has started the readings.
  }
  started_ = true;
  ControlMesh::tick_now();
}

std::vector<ClockSync::Reading> ClockSync::readings() {
  std::vector<Reading> readings;
  const auto deadline = Clock::now() + kLongestWait;
  const auto over = [&] {
    std::lock_guard lock(mutex_);
    readings = readings_;
    return !readings.empty() || !started_ || Clock::now() >= deadline;
  };
  while (!published_.sleep_unless(over, kCheckInterval)) {
  }
  return readings;
}

void ClockSync::on_frame(int peer, Frame frame) {
  const int64_t now = nanoseconds_now();
  std::string_view payload = frame.payload;
  if (frame.type == Frame::Type::Question) {
    const Pong pong{take<int64_t>(payload).value_or(0), now + offset_};
    return void(mesh_.send(peer, kGroup, {Frame::Type::Answer, to_wire(pong)}));
  }
  const std::optional<Pong> pong = take<Pong>(payload);
  if (!pong || pings_left_ == 0 || pong->sent < 0 || pong->sent > now || pong->answered < 0) return;
  if (const int64_t round_trip = now - pong->sent; round_trip < best_.round_trip) {
    best_ = {now, pong->answered - (now - round_trip / 2), round_trip};
  }
  --pings_left_ > 0 ? ping() : publish(best_);
}

void ClockSync::on_disconnect(int peer, LinkEnd) {
  if (peer == reference_ && std::exchange(pings_left_, 0) > 0) best_ = {};
}

void ClockSync::on_tick(Seconds elapsed) {
  if (!started_ || pings_left_ > 0 || (until_next_ -= elapsed) > Seconds()) return;
  until_next_ = period_;
  reference_ = mesh_.lowest_rank();
  if (reference_ == mesh_.rank()) return publish({nanoseconds_now(), offset_, best_.round_trip});
  pings_left_ = kPings;
  best_.round_trip = INT64_MAX;
  ping();
}

void ClockSync::ping() {
  mesh_.send(reference_, kGroup, {Frame::Type::Question, to_wire(nanoseconds_now())});
}

void ClockSync::publish(const Reading& reading) {
  offset_ = reading.offset;
  std::lock_guard lock(mutex_);
  if (const auto trace = trace_.lock()) note(*trace, reading);
  if (readings_.size() == kMostReadings) {
    for (size_t i = 0; i < kMostReadings / 2; ++i) readings_[i] = readings_[2 * i];
    readings_.resize(kMostReadings / 2);
  }
  readings_.push_back(reading);
  published_.ring();
}

}  // namespace mixcomm
