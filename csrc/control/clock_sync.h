#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "control/mesh.h"
#include "tracing/trace.h"

namespace mixcomm {

// Measures, on the control thread, how far this rank's clock is from world rank 0's. It repeats
// that, since clocks drift. Until it is started it only answers the peers. Once rank 0 has gone,
// the lowest rank that is left stands in for it.
class ClockSync final : public ControlMesh::Listener {
 public:
  static constexpr uint64_t kGroup = UINT64_MAX - 1;

  // In nanoseconds. The offset, to be added to our times, is off by at most half the round trip.
  struct Reading {
    int64_t at, offset, round_trip;
  };

  ClockSync(ControlMesh& mesh, int ranks);

  // Readings also go to `trace`, if there is one.
  void start(const std::shared_ptr<Trace>& trace);
  // Waits briefly for the first.
  std::vector<Reading> readings();

 private:
  void on_frame(int peer, Frame frame) override;
  void on_disconnect(int peer, LinkEnd) override;
  void on_tick(Seconds elapsed) override;

  void ping();
  void publish(const Reading& reading);

  ControlMesh& mesh_;
  const Seconds period_;
  std::atomic<bool> started_ = false;
  Doorbell published_;

  std::mutex mutex_;
  std::weak_ptr<Trace> trace_;
  std::vector<Reading> readings_;

  // The control thread's alone.
  Seconds until_next_{};
  int reference_ = 0;
  int64_t offset_ = 0;  // of the last reading
  int pings_left_ = 0;
  Reading best_{};
};

}  // namespace mixcomm
