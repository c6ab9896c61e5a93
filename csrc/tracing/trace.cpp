#include "tracing/trace.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <fstream>

#include "tracing/call_sites.h"
#include "tracing/json.h"
#include "tracing/mapped_write.h"

namespace mixcomm {
namespace {

// A multiple of every page size.
constexpr size_t kSegment = 256 << 10;
// What follows a record's kind.
constexpr size_t kRest = sizeof(Record) - sizeof(Record::Kind);
constexpr const char* kTruncated = "the file was truncated";

}  // namespace

Trace::Trace(Descriptor file, std::string path) : file_(std::move(file)), path_(std::move(path)) {
  length_ = lseek(file_.get(), 0, SEEK_END);
  note_load();
}

Trace::~Trace() {
  if (is_stopped_) return;
  // Readers skip the zeros anyway.
  [[maybe_unused]] const int ignored = ftruncate(file_.get(), length_);
}

std::shared_ptr<Record> Trace::add(const Record& record) {
  std::lock_guard lock(mutex_);
  while (last_site_ < record.origin.site) define_site(++last_site_);
  const char* rest = reinterpret_cast<const char*>(&record) + sizeof record.kind;
  return append(record.kind, rest, record.entered);
}

void Trace::complete(Record& place, const Record& record) {
  {
    const MappedWrite write(&place, record.ended);
    place.peer = record.peer;
    place.entered = record.entered;
    place.ended = record.ended;
    place.origin = record.origin;
    std::atomic_ref(place.outcome).store(record.outcome, std::memory_order_release);
    if (!write.was_lost()) return;
  }
  std::lock_guard lock(mutex_);
  stop(kTruncated);
}

void Trace::note(std::string_view topic, uint64_t communicator, std::string_view text) {
  std::lock_guard lock(mutex_);
  append_note(topic, communicator, text);
}

void Trace::note_load() {
  std::string ran, waited;
  if (std::ifstream("/proc/self/schedstat") >> ran >> waited) note("load", 0, ran + " " + waited);
}

std::shared_ptr<Record> Trace::append(Record::Kind kind, const void* rest, int64_t now) {
  if (!is_stopped_ && length_ >= mapped_to_) map_next_segment();
  if (is_stopped_) return nullptr;
  std::byte* place = segment_.get() + length_ % kSegment;
  length_ += sizeof(Record);
  auto* record = reinterpret_cast<Record*>(place);
  {
    const MappedWrite write(place, now);
    std::memcpy(place + sizeof kind, rest, kRest);
    // Last, so that a kill leaves no half record.
    std::atomic_ref(record->kind).store(kind, std::memory_order_release);
    if (!write.was_lost()) return {segment_, record};
  }
  stop(kTruncated);
  return nullptr;
}

void Trace::append_note(std::string_view topic, uint64_t communicator, std::string_view text) {
  const int64_t now = nanoseconds_now();
  std::string words = std::string(topic) + " " + std::to_string(communicator) + " " +
                      std::to_string(now) + " " + std::string(text);
  std::ranges::replace(words, '\0', ' ');
  words.resize((words.size() / kRest + 1) * kRest);  // Zeros end a note.
  for (size_t at = 0; at < words.size(); at += kRest) append(Record::Kind::Note, &words[at], now);
}

void Trace::define_site(uint16_t number) {
  const CallSite site = per_process<CallSites>().at(number);
  append_note("site", 0,
              R"({"id": )" + std::to_string(number) + R"(, "file": )" + json_string(site.file) +
                  R"(, "line": )" + std::to_string(site.line) + R"(, "wrapper": )" +
                  json_string(site.wrapper) + "}");
}

void Trace::map_next_segment() {
  const size_t start = length_ / kSegment * kSegment;
  mapped_to_ = start + kSegment;
  if (lseek(file_.get(), 0, SEEK_END) < static_cast<off_t>(length_)) return stop(kTruncated);
  // A write to a hole in the file would be a SIGBUS on a full disk.
  int error;
  while ((error = posix_fallocate(file_.get(), start, kSegment)) == EINTR) {
  }
  if (error == 0) {
    void* data = mmap(nullptr, kSegment, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), start);
    if (data != MAP_FAILED) {
      return segment_.reset(static_cast<std::byte*>(data), [](void* at) { munmap(at, kSegment); });
    }
    error = errno;
  }
  stop(std::strerror(error));
}

void Trace::stop(const char* reason) {
  if (std::exchange(is_stopped_, true)) return;
  std::fprintf(stderr, "mixcomm warning: the trace %s ends here, and the job goes on: %s\n",
               path_.c_str(), reason);
  segment_.reset();
}

}  // namespace mixcomm
