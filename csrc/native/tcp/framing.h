// The two ends of one TCP stream of chunks.
#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <vector>

#include "core/fork.h"
#include "native/tcp/chunk.h"

namespace mixcomm {

// The chunk that is being written.
class Outbox {
 public:
  // `message` is where the whole message lies.
  void put(const Chunk& header, const std::byte* message) {
    header_ = header;
    end_ = message + header.offset + header.length;
    unsent_ = sizeof(Chunk) + header.length;
  }
  void clear() { unsent_ = 0; }
  bool empty() const { return unsent_ == 0; }
  const Chunk& header() const { return header_; }
  size_t unsent() const { return unsent_; }
  // Copies the unsent data, so that the message's memory may go.
  void keep_copy() {
    const size_t bytes = std::min<size_t>(unsent_, header_.length);
    copy_.assign(end_ - bytes, end_);
    end_ = copy_.data() + bytes;
  }

  // Writes what the socket has room for. Returns as `send` does.
  ssize_t write(const Descriptor& socket, int flags = 0) {
    const size_t of_data = std::min<size_t>(unsent_, header_.length);
    const size_t of_header = unsent_ - of_data;
    std::byte* header = reinterpret_cast<std::byte*>(&header_ + 1) - of_header;
    ssize_t sent;
    if (unsent_ <= kJoinedBytes) {
      std::byte joined[kJoinedBytes];
      std::copy_n(end_ - of_data, of_data, std::copy_n(header, of_header, joined));
      sent = send(socket.get(), joined, unsent_, flags | MSG_NOSIGNAL);
    } else {
      iovec pieces[] = {{header, of_header}, {const_cast<std::byte*>(end_ - of_data), of_data}};
      msghdr message{};
      message.msg_iov = pieces;
      message.msg_iovlen = 2;
      sent = sendmsg(socket.get(), &message, flags | MSG_NOSIGNAL);
    }
    if (sent > 0) unsent_ -= sent;
    return sent;
  }

 private:
  // Up to this size a header and its data are joined, since `send` costs the kernel less than
  // `sendmsg`: 3% of a broadcast of 16 bytes. At 4 KiB there was nothing to gain.
  static constexpr size_t kJoinedBytes = 1 << 10;

  Chunk header_;
  const std::byte* end_ = nullptr;  // of the chunk's data
  size_t unsent_ = 0;               // of its header and data
  std::vector<std::byte> copy_;
};

// The bytes that came along with a header, and have not been used yet.
class Inbox {
 public:
  const std::byte* data() const { return memory_.get() + begin_; }
  size_t size() const { return end_ - begin_; }
  bool has_header() const { return size() >= sizeof(Chunk); }
  void drop(size_t bytes) { begin_ += bytes; }
  // Replaces the contents with fewer than Chunk::kAlignment bytes.
  void assign(const std::byte* from, size_t bytes) {
    std::memcpy(memory_.get(), from, bytes);
    begin_ = 0;
    end_ = bytes;
  }

  // The next header, once it has come. `read(to, bytes)` returns how many bytes it has fetched.
  template <class Read>
  std::optional<Chunk> take_header(const Read& read) {
    if (!has_header()) {
      if (!memory_) memory_.reset(new std::byte[kCapacity]);
      std::memmove(memory_.get(), data(), size());
      end_ -= std::exchange(begin_, 0);
      end_ += read(memory_.get() + end_, kCapacity - end_);
      if (!has_header()) return std::nullopt;
    }
    Chunk header;
    std::memcpy(&header, data(), sizeof header);
    drop(sizeof header);
    return header;
  }

 private:
  // A header and this much data are read in one system call.
  static constexpr size_t kCapacity = sizeof(Chunk) + (8 << 10);

  std::unique_ptr<std::byte[]> memory_;
  size_t begin_ = 0, end_ = 0;
};

}  // namespace mixcomm
