#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>

#include "core/fork.h"
#include "core/wait.h"

namespace mixcomm {

// The memory of one rank's shared tensors: a file that the host's other ranks map whole. Each
// allocation keeps it alive, so a tensor depends on neither the communicator nor the peers.
// Thread-safe.
class Heap : public std::enable_shared_from_this<Heap> {
 public:
  // `file` is empty, and grows as needed.
  explicit Heap(Descriptor file) : file_(std::move(file)) {}

  // Dropping it returns its pages to the system, although the peers still map them.
  std::shared_ptr<std::byte> allocate(size_t bytes);
  // Where `data` lies in the file, if it does.
  std::optional<uint64_t> offset_of(const std::byte* data) const;
  // Makes these bytes of an allocation private, with their values, so that no peer reaches them.
  void detach(std::byte* data, size_t bytes);

 private:
  struct Block {
    uint64_t offset;
    size_t bytes;
  };

  uint64_t reserve(size_t bytes);
  void free(std::byte* data, Block block);
  void discard(Block block);

  const Descriptor file_;
  mutable SpinLock mutex_;
  std::map<const std::byte*, Block> by_address_;
  std::map<uint64_t, size_t> by_offset_;
  uint64_t file_bytes_ = 0;
};

}  // namespace mixcomm
