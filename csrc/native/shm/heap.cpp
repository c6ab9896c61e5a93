#include "native/shm/heap.h"

#include <fcntl.h>

#include <mutex>
#include <system_error>

#include "native/shm/mapping.h"

namespace mixcomm {
namespace {

// `detach` holds this much twice at a time.
constexpr size_t kDetachBytes = 16 << 20;

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

bool map_at(std::byte* at, size_t bytes, int flags, int fd, uint64_t offset) {
  return mmap(at, bytes, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, offset) != MAP_FAILED;
}

}  // namespace

std::shared_ptr<std::byte> Heap::allocate(size_t bytes) {
  bytes = round_up(std::max<size_t>(bytes, 1), page_bytes());
  // The kernel refuses private memory that it could never provide, but not a file's.
  void* place = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (place == MAP_FAILED) throw_errno("allocating memory");
  const Block block{reserve(bytes), bytes};
  // A forked child must leave its parent's pages alone.
  const std::shared_ptr<std::byte> memory(
      static_cast<std::byte*>(place),
      [self = shared_from_this(), block, born = fork_generation()](std::byte* data) {
        if (born == fork_generation()) self->free(data, block);
      });
  const std::lock_guard lock(mutex_);
  if (const uint64_t end = block.offset + bytes; end > file_bytes_) {
    if (ftruncate(file_.get(), end) != 0) throw_errno("growing shared memory");
    file_bytes_ = end;
  }
  if (!map_at(memory.get(), bytes, MAP_SHARED, file_.get(), block.offset)) {
    throw_errno("mapping shared memory");
  }
  by_address_.emplace(memory.get(), block);
  return memory;
}

std::optional<uint64_t> Heap::offset_of(const std::byte* data) const {
  const std::lock_guard lock(mutex_);
  const auto after = by_address_.upper_bound(data);
  if (after == by_address_.begin()) return std::nullopt;
  const auto& [start, block] = *std::prev(after);
  return data < start + block.bytes ? std::optional(block.offset + (data - start)) : std::nullopt;
}

// Each step is atomic, so other threads may go on writing to the rest of the first and last page.
void Heap::detach(std::byte* data, size_t bytes) {
  const size_t page = page_bytes(), before = reinterpret_cast<uintptr_t>(data) % page;
  std::byte* const start = data - before;
  const Block whole{offset_of(start).value(), round_up(before + bytes, page)};
  if (!map_at(start, whole.bytes, MAP_PRIVATE | MAP_NORESERVE, file_.get(), whole.offset)) {
    throw_errno("taking back shared memory");
  }
  for (size_t done = 0; done < whole.bytes; done += kDetachBytes) {
    const size_t end = std::min(done + kDetachBytes, whole.bytes);
    // A private page goes on showing the file until it is written to.
    for (size_t at = done; at < end; at += page) {
      std::atomic_ref word(*reinterpret_cast<uint32_t*>(start + at));
      for (uint32_t value = word; !word.compare_exchange_weak(value, value);) {
      }
    }
    discard({whole.offset + done, end - done});
  }
}

// The first gap that fits, which keeps the file, and so the peers' mappings, from growing for ever.
uint64_t Heap::reserve(size_t bytes) {
  const std::lock_guard lock(mutex_);
  uint64_t gap = 0;
  for (const auto& [offset, length] : by_offset_) {
    if (offset - gap >= bytes) break;
    gap = offset + length;
  }
  by_offset_.emplace(gap, bytes);
  return gap;
}

void Heap::free(std::byte* data, Block block) {
  discard(block);
  {
    const std::lock_guard lock(mutex_);
    by_address_.erase(data);
    by_offset_.erase(block.offset);
  }
  munmap(data, block.bytes);
}

void Heap::discard(Block block) {
  fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, block.offset, block.bytes);
}

}  // namespace mixcomm
