#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "core/call.h"
#include "tracing/log.h"
#include "tracing/trace.h"

namespace mixcomm {

// Takes one communicator's calls to the trace, to its log, and to those of its ancestors.
class CallRecorder {
 public:
  // A call that has begun.
  class Entry {
   public:
    // `peer` is the sender of a receive, which may not have been known at first.
    void end(Record::Outcome outcome, std::optional<int> peer = std::nullopt);
    // For a call that another clock has timed.
    void end(Record::Outcome outcome, int64_t entered, int64_t ended);

   private:
    friend class CallRecorder;
    Record call_;
    std::shared_ptr<Record> traced_;
    std::shared_ptr<Log> log_;
  };

  CallRecorder(uint64_t communicator, int ranks, const CallRecorder* parent);

  // While both log and trace are off, these read no clock and return nothing.
  std::optional<Entry> begin(const Call& call) {
    return is_on() ? std::optional(begin(record_of(call))) : std::nullopt;
  }
  std::optional<Entry> begin_transfer(bool sending, BackendId backend, const Buffer& buffer,
                                      int peer, int tag);
  void note(std::string_view topic, std::string_view text = {}) {
    if (const auto file = trace()) file->note(topic, communicator_, text);
  }

  bool is_on() const {
    for (const Log* log = log_.get(); log; log = log->parent.get()) {
      if (log->on.load(std::memory_order_relaxed)) return true;
    }
    return tracing_.load(std::memory_order_relaxed);
  }
  Log& log() const { return *log_; }
  // Null stops tracing.
  void trace_to(std::shared_ptr<Trace> trace);
  std::shared_ptr<Trace> trace() const;

 private:
  static Record record_of(const Call& call);
  Entry begin(const Record& call);

  const uint64_t communicator_;
  const int ranks_;
  const std::shared_ptr<Log> log_;
  std::atomic<bool> tracing_ = false;
  mutable std::mutex mutex_;
  std::shared_ptr<Trace> trace_;
};

}  // namespace mixcomm
