#include "tracing/recorder.h"

#include <algorithm>

namespace mixcomm {

void CallRecorder::Entry::end(Record::Outcome outcome, std::optional<int> peer) {
  call_.peer = peer.value_or(call_.peer);
  end(outcome, call_.entered, nanoseconds_now());
}

void CallRecorder::Entry::end(Record::Outcome outcome, int64_t entered, int64_t ended) {
  call_.entered = entered;
  call_.ended = ended;
  call_.outcome = outcome;
  const std::shared_ptr<Trace> trace = std::move(trace_);
  if (const auto traced = std::move(traced_)) trace->complete(*traced, call_);
  const std::shared_ptr<Log> own = std::move(log_);
  if (outcome != Record::Outcome::Done || call_.backend == BackendId::None) return;
  for (Log* log = own.get(); log; log = log->parent.get()) {
    if (log->on.load(std::memory_order_relaxed)) log->add(call_);
  }
}

CallRecorder::Waiting::~Waiting() {
  if (!entry_) return;
  const bool threw = std::uncaught_exceptions() > exceptions_;
  entry_->end(threw ? Record::Outcome::Failed : Record::Outcome::Done);
}

CallRecorder::CallRecorder(uint64_t communicator, int ranks, const CallRecorder* parent)
    : communicator_(communicator),
      ranks_(ranks),
      log_(std::make_shared<Log>(parent ? parent->log_ : nullptr)) {
  if (parent) log_->on = parent->log_->on.load();
}

std::optional<CallRecorder::Entry> CallRecorder::begin_transfer(bool sending, BackendId backend,
                                                                const Buffer& buffer, int peer,
                                                                int tag, bool async) {
  if (!is_on()) return std::nullopt;
  Origin origin = Origin::here();
  origin.is_async |= async;
  return begin({.op = sending ? Op::Send : Op::Recv,
                .backend = backend,
                .scalar = buffer.dtype.scalar(),
                .on_gpu = buffer.device >= 0,
                .bytes = buffer.bytes(),
                .peer = peer,
                .tag = tag,
                .origin = origin});
}

void CallRecorder::trace_to(std::shared_ptr<Trace> trace) {
  std::lock_guard lock(mutex_);
  tracing_ = trace != nullptr;
  trace_ = std::move(trace);
}

std::shared_ptr<Trace> CallRecorder::trace() const {
  if (!is_tracing()) return nullptr;
  std::lock_guard lock(mutex_);
  return trace_;
}

Record CallRecorder::record_of(const Call& call) {
  const Signature& signature = call.signature;
  const bool uneven = signature.op == Op::AllToAll && !call.counts.empty();
  const uint64_t count = uneven ? std::max(call.in->count, call.out->count) : signature.count;
  return {.op = signature.op,
          .backend = signature.backend,
          .scalar = signature.dtype.scalar(),
          .reduction = signature.reduction,
          .on_gpu = call.device() >= 0,
          .uneven = uneven,
          .number = signature.number,
          .bytes = count * signature.dtype.size(),
          .peer = signature.root,
          .origin = Origin::here()};
}

CallRecorder::Entry CallRecorder::begin(const Record& call) {
  Entry entry;
  entry.call_ = call;
  entry.call_.communicator = communicator_;
  entry.call_.ranks = ranks_;
  entry.call_.entered = nanoseconds_now();
  entry.log_ = log_;
  entry.trace_ = trace();
  if (entry.trace_) entry.traced_ = entry.trace_->add(entry.call_);
  return entry;
}

}  // namespace mixcomm
