#include "tracing/log.h"

#include <algorithm>
#include <bit>

namespace mixcomm {

void Log::add(Record call) {
  std::lock_guard lock(mutex_);
  Key key{call.op, call.backend, call.ranks, call.bytes, false, call.origin.codec};
  if (call.uneven || (totals_.size() >= kMostExactKeys && !totals_.contains(key))) {
    key.bytes = std::bit_ceil(call.bytes);
    key.rounded = true;
  }
  Total& total = totals_[key];
  ++total.calls;
  total.bytes += call.bytes;
  total.nanoseconds += call.ended - call.entered;
  if (key.codec) total.saved_bytes += (call.origin.compression - 1.0) * call.bytes;

  if (call.op >= Op::Send) return;
  call.bytes = key.bytes;
  call.uneven = key.rounded;
  if (window_.size() < kWindow) window_.emplace_back();
  window_[collectives_++ % kWindow] = call;
}

std::map<Log::Key, Log::Total> Log::totals() const {
  std::lock_guard lock(mutex_);
  return totals_;
}

std::vector<Record> Log::latest(size_t most) const {
  std::lock_guard lock(mutex_);
  std::vector<Record> calls;
  for (size_t at = collectives_ - std::min(most, window_.size()); at < collectives_; ++at) {
    calls.push_back(window_[at % kWindow]);
  }
  return calls;
}

}  // namespace mixcomm
