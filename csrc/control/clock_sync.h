#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "control/mesh.h"
#include "tracing/trace.h"

namespace mixcomm {

// Measures, on the control thread, how far this rank's clock is from world rank 0's. It repeats
// that, since clocks drift. Until it is started it only answers the peers.
class ClockSync final : public ControlMesh::Listener {
 public:
  static constexpr uint64_t kGroup = UINT64_MAX;

  // In nanoseconds. The offset, to be added to our times, is off by at most half the round trip.
  struct Reading {
    int64_t at, offset, round_trip;
  };

  ClockSync(ControlMesh& mesh, bool is_reference, int ranks);

  // Readings also go to `trace`, if there is one.
  void start(const std::shared_ptr<Trace>& trace);
  // Waits briefly for the first.
  std::vector<Reading> readings();

 private:
  void on_frame(int peer, Frame frame) override;
  void on_disconnect(int) override {}
  void on_tick(Seconds elapsed) override;

  void ping();
  void publish(const Reading& reading);

  ControlMesh& mesh_;
  const bool is_reference_;
  const Seconds period_;
  std::atomic<bool> started_ = false;
  Doorbell published_;

  std::mutex mutex_;
  std::weak_ptr<Trace> trace_;
  std::vector<Reading> readings_;

  // The control thread's alone.
  Seconds until_next_{};
  int pings_left_ = 0;
  Reading best_{};
};

}  // namespace mixcomm
