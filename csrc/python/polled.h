#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/progress.h"
#include "python/python.h"
#include "runtime/request.h"

namespace mixcomm {

// The requests of one library that are in flight. A library cannot signal that they have ended,
// so each has an `Operation` in Python that is polled: by a thread that waits for it, and else by
// the progress thread. Thread-safe.
class PolledRequests : public std::enable_shared_from_this<PolledRequests> {
 public:
  struct Description {
    std::string text;                 // if empty, that of the collective or the first transfer
    std::vector<Transfer> transfers;  // they have begun
    std::optional<Signature> collective = std::nullopt;
    bool is_stream_ordered = false;
  };

  PolledRequests(std::shared_ptr<Group> group, BackendId backend, bool on_stream);
  // A request for local work on a GPU stream, which belongs to no library. It needs the GIL.
  static std::shared_ptr<Request> on_stream(std::shared_ptr<Group> group, nb::handle operation);

  // These two need the GIL. `async`: the caller will not wait at once.
  std::shared_ptr<Request> add(nb::handle operation, Description description, bool async);
  // Ends those that are done, without asking as the program would. Returns whether any was.
  bool poll();

  // These must not have the GIL.
  bool is_idle();
  void finish_matched_receives();
  // Waits for all but the receives on the host, which can be given up.
  void flush();
  void abandon_all();

 private:
  class Polled;

  std::vector<std::shared_ptr<Request>> in_flight(size_t most = SIZE_MAX);
  void wake_progress_thread();

  const std::shared_ptr<Group> group_;
  const BackendId backend_;
  const bool on_stream_;
  std::mutex mutex_;
  std::map<uint64_t, std::shared_ptr<Request>> in_flight_;
  uint64_t next_id_ = 0;
  FlowControl::Calls launched_;  // on a stream
  std::shared_ptr<ProgressThread::Source> source_;
  Backoff backoff_;
};

// A library may still touch the memory of a transfer that has failed, so that is never freed.
void leak(std::shared_ptr<void> memory);

}  // namespace mixcomm
