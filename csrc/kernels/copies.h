#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "core/wait.h"
#include "kernels/kernels.h"

namespace mixcomm {

// Puts copies off, so as to make three in one loop. One stream cannot keep enough cache misses
// in flight: a 1 MiB all_to_all measured 1.3 times as fast this way.
//
// No copy may read what an earlier one writes. Unless it goes past the cache, it may overwrite what
// an earlier one reads if the two start at the same address.
class CopyBatch {
 public:
  void add(std::byte* to, const std::byte* from, size_t bytes, bool past_cache = false) {
    if (bytes == 0 || to == from) return;
    // Two such streams in one loop measured up to seven times as slow, on huge pages of a Zen 3.
    const auto earlier = std::span(copies_).first(count_);
    if (past_cache && std::ranges::any_of(earlier, &Copy::past_cache)) {
      return copy_bytes(to, from, bytes, true);
    }
    if (count_ == copies_.size()) flush();
    copies_[count_] = {to, from,
                       past_cache && reinterpret_cast<uintptr_t>(to) % kStreamAlignment == 0};
    lengths_[count_++] = bytes;
  }

  void flush() {
    if (count_ == 0) return;
    size_t shared = *std::min_element(lengths_.begin(), lengths_.begin() + count_);
    shared = count_ > 1 && shared >= kShortCopy ? shared / kCacheLine * kCacheLine : 0;
    if (shared > 0) kernels().copy_together(copies_.data(), count_, shared);
    for (size_t i = 0; i < count_; ++i) {
      const auto [to, from, past_cache] = copies_[i];
      copy_bytes(to + shared, from + shared, lengths_[i] - shared, past_cache);
    }
    count_ = 0;
  }

 private:
  std::array<Copy, 3> copies_;
  std::array<size_t, 3> lengths_;
  size_t count_ = 0;
};

// Writes to shared memory that only ever flows one way. An ordinary store must first take its
// line back from the reader. Between cores with one L3 cache that is still 1.6 times as fast as
// going through main memory; between cores without, it is 2.6 times as slow. Where a process runs
// may change at any time, so both ways are timed as the data goes by.
class OneWayWriter {
 public:
  void write(std::byte* to, const std::byte* from, size_t bytes) {
    if (bytes < kTimedBytes) return copy_bytes(to, from, bytes);
    const bool preferred = cost_[false] > kReaderHandicap * cost_[true];
    const bool past_cache = writes_++ % kTrialEvery == 0 ? !preferred : preferred;
    const auto start = Clock::now();
    copy_bytes(to, from, bytes, past_cache);
    const double sample = Seconds(Clock::now() - start).count() / bytes;
    // One sample may have met an interrupt or a page fault, so a rise is believed slowly.
    double& cost = cost_[past_cache];
    cost = cost == 0 || sample < cost ? sample : std::min(sample, cost * 1.25);
  }

 private:
  static constexpr size_t kTimedBytes = 16 << 10;
  static constexpr unsigned kTrialEvery = 64;
  // Reading from main memory is slower too, which the writer's clock does not show.
  static constexpr double kReaderHandicap = 1.6;

  std::array<double, 2> cost_{};  // seconds a byte, through the cache and past it
  unsigned writes_ = 0;
};

}  // namespace mixcomm
