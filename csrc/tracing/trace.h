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

  // Returns the record's place, to be completed there; null once the trace has stopped.
  std::shared_ptr<Record> add(const Record& record);
  // Brings `place` up to date with the `record` that has ended.
  void complete(Record& place, const Record& record);
  // Whatever is not a call, as the words "TOPIC COMMUNICATOR TIME TEXT".
  void note(std::string_view topic, uint64_t communicator, std::string_view text);
  // How long the main thread has run so far, and how long it has waited for a core.
  void note_load();

 private:
  // The mutex is held in these.
  std::shared_ptr<Record> append(Record::Kind kind, const void* rest, int64_t now);
  void append_note(std::string_view topic, uint64_t communicator, std::string_view text);
  void define_site(uint16_t number);
  void map_next_segment();
  void stop(const char* reason);

  Descriptor file_;
  const std::string path_;
  std::mutex mutex_;
  std::shared_ptr<std::byte> segment_;
  size_t length_ = 0, mapped_to_ = 0;
  uint16_t last_site_ = 0;  // Notes define all up to this one.
  bool is_stopped_ = false;
};

}  // namespace mixcomm
