#pragma once

#include <exception>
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
  // A call or a wait that has begun.
  class Entry {
   public:
    // `peer` is the sender of a receive, which may not have been known at first.
    void end(Record::Outcome outcome, std::optional<int> peer = std::nullopt);
    // For a call that another clock has timed.
    void end(Record::Outcome outcome, int64_t entered, int64_t ended);
    void mark_async() { call_.origin.is_async = true; }

   private:
    friend class CallRecorder;
    Record call_;
    std::shared_ptr<Trace> trace_;
    std::shared_ptr<Record> traced_;
    std::shared_ptr<Log> log_;
  };

  // Records a wait for as long as it lives.
  class Waiting {
   public:
    explicit Waiting(CallRecorder& recorder) : entry_(recorder.begin_wait()) {}
    Waiting(const Waiting&) = delete;
    ~Waiting();

   private:
    std::optional<Entry> entry_;
    const int exceptions_ = entry_ ? std::uncaught_exceptions() : 0;
  };

  CallRecorder(uint64_t communicator, int ranks, const CallRecorder* parent);

  // While both log and trace are off, these read no clock and return nothing.
  std::optional<Entry> begin(const Call& call) {
    return is_on() ? std::optional(begin(record_of(call))) : std::nullopt;
  }
  std::optional<Entry> begin_transfer(bool sending, BackendId backend, const Buffer& buffer,
                                      int peer, int tag, bool async);
  // A wait is a time in which the program is blocked, outside a blocking call's own record.
  std::optional<Entry> begin_wait() {
    return traces_waits_here() ? std::optional(begin(wait_at(Origin::here().site))) : std::nullopt;
  }
  // For one that another clock has timed.
  void add_wait(uint16_t site, int64_t entered, int64_t ended) {
    begin(wait_at(site)).end(Record::Outcome::Done, entered, ended);
  }
  void note(std::string_view topic, std::string_view text = {}) {
    if (const auto file = trace()) file->note(topic, communicator_, text);
  }

  bool is_on() const {
    for (const Log* log = log_.get(); log; log = log->parent.get()) {
      if (log->on.load(std::memory_order_relaxed)) return true;
    }
    return is_tracing();
  }
  bool is_tracing() const { return tracing_.load(std::memory_order_relaxed); }
  // Whoever waits within an asynchronous call is not the program.
  bool traces_waits_here() const {
    return is_tracing() && !Origin::here().is_async && !in_background_thread();
  }
  Log& log() const { return *log_; }
  // Null stops tracing.
  void trace_to(std::shared_ptr<Trace> trace);
  std::shared_ptr<Trace> trace() const;

 private:
  static Record record_of(const Call& call);
  static Record wait_at(uint16_t site) { return {.kind = Record::Kind::Wait, .origin = {site}}; }
  Entry begin(const Record& call);

  const uint64_t communicator_;
  const int ranks_;
  const std::shared_ptr<Log> log_;
  std::atomic<bool> tracing_ = false;
  mutable std::mutex mutex_;
  std::shared_ptr<Trace> trace_;
};

}  // namespace mixcomm
