#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "tracing/record.h"

namespace mixcomm {

// Totals by kind of call, and the latest calls one by one, in bounded memory. Thread-safe.
class Log {
 public:
  struct Key {
    Op op;
    BackendId backend;
    int32_t ranks;
    uint64_t bytes;
    bool rounded;  // `bytes` is the next power of two, and stands for several sizes
    uint8_t codec;
    auto operator<=>(const Key&) const = default;
  };
  struct Total {
    uint64_t calls = 0, bytes = 0;
    int64_t nanoseconds = 0;
    double saved_bytes = 0;  // by the codec
  };

  explicit Log(std::shared_ptr<Log> parent) : parent(std::move(parent)) {}

  void add(Record call);
  std::map<Key, Total> totals() const;
  // Collectives, oldest first. Their `bytes` and `uneven` are their key's `bytes` and `rounded`.
  std::vector<Record> latest(size_t most) const;

  std::shared_ptr<Log> parent;  // of the communicator that this one was split from
  std::atomic<bool> on = false;

 private:
  static constexpr size_t kMostExactKeys = 512;
  static constexpr size_t kWindow = 1 << 15;

  mutable std::mutex mutex_;
  std::map<Key, Total> totals_;
  std::vector<Record> window_;
  size_t collectives_ = 0;
};

}  // namespace mixcomm
