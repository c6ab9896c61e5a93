#include "tracing/trace.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstring>

namespace mixcomm {
namespace {

// A multiple of every page size.
constexpr size_t kSegment = 256 << 10;
// What follows a record's kind.
constexpr size_t kRest = sizeof(Record) - sizeof(Record::Kind);

}  // namespace

Trace::Trace(Descriptor file, std::string path) : file_(std::move(file)), path_(std::move(path)) {
  length_ = lseek(file_.get(), 0, SEEK_END);
}

Trace::~Trace() {
  // Readers skip the zeros anyway.
  [[maybe_unused]] const int ignored = ftruncate(file_.get(), length_);
}

std::shared_ptr<Record> Trace::add(const Record& call) {
  std::lock_guard lock(mutex_);
  return append(Record::Kind::Call, reinterpret_cast<const char*>(&call) + sizeof call.kind);
}

void Trace::note(std::string_view topic, uint64_t communicator, std::string_view text) {
  std::string words = std::string(topic) + " " + std::to_string(communicator) + " " +
                      std::to_string(nanoseconds_now()) + " " + std::string(text);
  std::ranges::replace(words, '\0', ' ');
  words.resize((words.size() / kRest + 1) * kRest);  // Zeros end a note.
  std::lock_guard lock(mutex_);
  for (size_t at = 0; at < words.size(); at += kRest) append(Record::Kind::Note, &words[at]);
}

std::shared_ptr<Record> Trace::append(Record::Kind kind, const void* rest) {
  if (length_ >= mapped_to_) map_next_segment();
  if (!segment_) return nullptr;
  std::byte* place = segment_.get() + length_ % kSegment;
  length_ += sizeof(Record);
  std::memcpy(place + sizeof kind, rest, kRest);
  auto* record = reinterpret_cast<Record*>(place);
  // Last, so that a kill leaves no half record.
  std::atomic_ref(record->kind).store(kind, std::memory_order_release);
  return {segment_, record};
}

void Trace::map_next_segment() {
  const size_t start = length_ / kSegment * kSegment;
  mapped_to_ = start + kSegment;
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
  std::fprintf(stderr, "mixcomm warning: the trace %s ends here, and the job goes on: %s\n",
               path_.c_str(), std::strerror(error));
  segment_.reset();
  mapped_to_ = SIZE_MAX;
}

}  // namespace mixcomm
