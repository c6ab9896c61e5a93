#pragma once

#include "python/python.h"

namespace mixcomm {

// `mixcomm.Work`.
struct Work {
  std::shared_ptr<Request> request;
  nb::object communicator;  // which would close if it were collected
  bool returns_sender = false;
};

// `Request::wait`, for a thread that holds the GIL.
bool wait_for(Request& request, std::optional<double> seconds = std::nullopt);

}  // namespace mixcomm
