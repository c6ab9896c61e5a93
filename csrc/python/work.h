#pragma once

#include "python/call_sites.h"

namespace mixcomm {

// `mixcomm.Work`.
struct Work {
  std::shared_ptr<Request> request;
  nb::object communicator;  // which would close if it were collected
  bool returns_sender = false;
};

// Records the program's wait for a request. It is made with the GIL held.
class TracedWait {
 public:
  // Unless it `blocks_host`, the wait is the current stream's.
  TracedWait(Request& request, bool blocks_host) {
    if (request.group().recorder().traces_waits_here()) begin(request, blocks_host);
  }

 private:
  void begin(Request& request, bool blocks_host);

  std::optional<AtCallSite> site_;
  std::optional<CallRecorder::Waiting> waiting_;
};

// `Request::wait`, for a thread that holds the GIL.
bool wait_for(Request& request, std::optional<double> seconds = std::nullopt);

}  // namespace mixcomm
