#pragma once

#include <functional>
#include <optional>
#include <stdexcept>

#include "core/wait.h"

namespace mixcomm {

// A call in flight.
class Work {
 public:
  virtual ~Work() = default;

  // Whether it has ended, well or badly. Never blocks, and never throws the call's failure.
  virtual bool is_completed() = 0;
  // Throws the call's failure. Returns false if `limit` passes first.
  virtual bool wait(std::optional<Seconds> limit) = 0;
  // Runs `callback`, which must not throw, when a collective has ended. See Queue.
  virtual void then(std::function<void()>) { throw std::logic_error("not a collective"); }
  // For a completed receive, the rank that sent it.
  virtual std::optional<int> sender() const { return std::nullopt; }
};

class Deadline {
 public:
  explicit Deadline(std::optional<Seconds> limit)
      : limit_(limit), start_(limit ? Clock::now() : Clock::time_point{}) {}
  bool passed() const { return limit_ && Clock::now() - start_ >= *limit_; }

 private:
  std::optional<Seconds> limit_;
  Clock::time_point start_;
};

}  // namespace mixcomm
