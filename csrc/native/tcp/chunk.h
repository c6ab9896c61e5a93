#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace mixcomm {

// What precedes every run of bytes on a TCP stream.
struct Chunk {
  // What the message is: a call's Signature, or an Envelope.
  using Label = std::array<std::byte, 32>;
  // Chunks start at multiples of this, so that no element is split between streams.
  static constexpr uint64_t kAlignment = 64;
  // Of those that a StripedChannel cuts.
  static constexpr uint64_t kLongest = 8 << 20;

  Label label;
  uint64_t total;   // bytes in the whole message
  uint64_t offset;  // of this chunk within it
  uint64_t length;
  uint32_t message;      // how many came before it, modulo 2^32
  uint32_t width;        // how many streams it may use
  uint64_t channel = 0;  // whose message it is, where communicators share the streams

  // Whether it can begin message number `next`.
  bool is_head(uint32_t next, uint32_t streams) const {
    return message == next && offset == 0 && width >= 1 && width <= streams &&
           (length == 0 || (width == 1 && length == total));
  }
  // Whether it lies within a message of `bytes`, of which `missing` are unaccounted for.
  bool fits(uint64_t bytes, uint64_t missing) const {
    return length <= missing && offset <= bytes - length && offset % kAlignment == 0 &&
           (length % kAlignment == 0 || offset + length == bytes);
  }
};
static_assert(sizeof(Chunk) == 72);

}  // namespace mixcomm
