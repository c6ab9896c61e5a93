// Device memory and pinned memory, which are both the host's, and copies between them.
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "runtime.h"

using namespace stand_in;

namespace {

// Zeros would hide a read of memory that nothing has written.
constexpr int kPoison = 0xA5;
constexpr size_t kAlignment = 512;

struct Block {
  size_t bytes = 0;
  cudaMemoryType type = cudaMemoryTypeUnregistered;
  int device = cudaInvalidDeviceId;
};

auto& mutex = *new std::mutex;
auto& blocks = *new std::map<const char*, Block, std::greater<>>;

Block block_of(const void* pointer) {
  const auto* address = static_cast<const char*>(pointer);
  const std::lock_guard lock(mutex);
  const auto found = blocks.lower_bound(address);
  if (found == blocks.end() || address >= found->first + found->second.bytes) return {};
  return found->second;
}

cudaError_t allocate(void** pointer, size_t bytes, cudaMemoryType type) {
  if (const cudaError_t error = check_unsafe_call()) return error;
  if (posix_memalign(pointer, kAlignment, bytes) != 0) return fail(cudaErrorMemoryAllocation);
  std::memset(*pointer, kPoison, bytes);
  const std::lock_guard lock(mutex);
  blocks[static_cast<char*>(*pointer)] = {bytes, type, use_device()};
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return allocate(pointer, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  if (const cudaError_t error = cudaDeviceSynchronize()) return error;
  const std::lock_guard lock(mutex);
  if (!blocks.erase(static_cast<char*>(pointer))) return fail(cudaErrorInvalidValue);
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const Block block = block_of(pointer);
  *attributes = {block.type, block.device};
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  // Pageable memory has been read or written by the time that the call returns.
  if (block_of(to).type == cudaMemoryTypeUnregistered) {
    if (const cudaError_t error = cudaStreamSynchronize(stream)) return error;
    std::memmove(to, from, bytes);
    return cudaSuccess;
  }
  if (block_of(from).type == cudaMemoryTypeUnregistered) {
    const auto* first = static_cast<const char*>(from);
    return enqueue(stream, [=, staged = std::vector(first, first + bytes)] {
      std::memcpy(to, staged.data(), bytes);
    });
  }
  return enqueue(stream, [=] { std::memmove(to, from, bytes); });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (const cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memset(to, value, bytes); });
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}
