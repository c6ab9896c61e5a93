#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "core/fork.h"
#include "tracing/record.h"

namespace mixcomm {

// One rank's trace file. Records are written into a mapping of it, so they cost no system call,
// and the kernel keeps them however the process ends. Thread-safe.
class Trace {
 public:
  // Records follow what `file` holds already. `path` is for messages.
  Trace(Descriptor file, std::string path);
  ~Trace();

  // Returns the record's place, to be completed there; null once the file cannot grow.
  std::shared_ptr<Record> add(const Record& call);
  // Whatever is not a call, as the words "TOPIC COMMUNICATOR TIME TEXT".
  void note(std::string_view topic, uint64_t communicator, std::string_view text);

 private:
  std::shared_ptr<Record> append(Record::Kind kind, const void* rest);
  void map_next_segment();

  Descriptor file_;
  const std::string path_;
  std::mutex mutex_;
  std::shared_ptr<std::byte> segment_;
  size_t length_ = 0, mapped_to_ = 0;
};

}  // namespace mixcomm
