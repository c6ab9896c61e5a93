#pragma once

#include <sys/mman.h>
#include <sys/stat.h>

#include <cstddef>
#include <optional>
#include <stdexcept>

#include "core/fork.h"

namespace mixcomm {

// Words written by different ranks are kept this far apart: CPUs fetch cache lines in pairs.
inline constexpr size_t kApart = 128;
inline constexpr size_t kPage = 4096;

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

inline size_t size_of_file(int fd) {
  struct stat file;
  if (fstat(fd, &file) != 0) throw_errno("inspecting shared memory");
  return file.st_size;
}

inline void require_size(int fd, size_t bytes) {
  if (size_of_file(fd) == bytes) return;
  throw std::runtime_error("the shared memory has the wrong size: do mixcomm versions differ?");
}

// A file of shared memory, mapped; or private memory, for a rank that is alone on its host.
// It starts as zeros, and a page costs nothing until touched.
class Mapping {
 public:
  Mapping(std::optional<int> fd, size_t bytes) : bytes_(bytes) {
    data_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                 fd ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS, fd.value_or(-1), 0);
    if (data_ == MAP_FAILED) throw_errno("mapping shared memory");
    madvise(data_, bytes, MADV_DONTFORK);
    madvise(data_, bytes, MADV_DONTDUMP);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(data_, bytes_); }

  // Gives the memory back. Private zeros take its place, in case a thread is still looking.
  void release() {
    mmap(data_, bytes_, PROT_READ | PROT_WRITE,
         MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  }

  std::byte* data() const { return static_cast<std::byte*>(data_); }
  size_t bytes() const { return bytes_; }

 private:
  void* data_;
  size_t bytes_;
};

}  // namespace mixcomm
