#include "native/shm/host_heaps.h"

#include <bit>

namespace mixcomm {

void HostHeaps::open(std::vector<Descriptor> files) {
  heap_ = make_fork_safe<Heap>(std::move(files[rank_]));
  peers_.clear();
  for (Descriptor& file : files) peers_.push_back({std::move(file)});
}

std::shared_ptr<std::byte> HostHeaps::allocate(size_t bytes) {
  used_heap_ = heap_.get();
  std::shared_ptr<std::byte> memory = heap_->allocate(bytes);
  statuses_[rank_].newest_end = *heap_->offset_of(memory.get()) + bytes;
  return memory;
}

void HostHeaps::map_peers() {
  for (size_t rank = 0; rank < peers_.size(); ++rank) {
    if (static_cast<int>(rank) == rank_) continue;
    auto& [file, mappings] = peers_[rank];
    const size_t bytes = statuses_[rank].newest_end;
    if (bytes <= (mappings.empty() ? 0 : mappings.back().bytes())) continue;
    bases_[rank] = mappings.emplace_back(file.get(), std::bit_ceil(bytes)).data();
  }
}

void HostHeaps::close() {
  used_heap_ = nullptr;
  heap_.reset();
  peers_.clear();
}

}  // namespace mixcomm
