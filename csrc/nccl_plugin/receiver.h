#pragma once

#include "native/tcp/framing.h"
#include "nccl_plugin/connection.h"

namespace mixcomm::nccl {

// A stream pauses at a chunk whose receive has not been posted. That holds up no earlier message,
// since each stream carries its chunks in the order of their messages.
class Receiver final : public Connection {
 public:
  Receiver(Streams streams, Workers& workers, std::span<Traffic> traffic);
  ~Receiver() override { close(); }

 private:
  struct Stream {
    Inbox inbox;
    std::optional<Chunk> chunk;  // the one being read
    Request* request = nullptr;  // that it is for, once it has been checked
    size_t placed = 0;           // of its bytes
    bool at_end = false;

    // These two are guarded by `mutex_`.
    std::optional<uint32_t> awaited;  // the message that it has paused at
    bool finished = false;
  };

  void serve(size_t index) override;
  void on_post(Request& request) override;
  void check(const Request& request) override;
  bool match(Stream& stream);
  void read_data(size_t index);
  size_t read(size_t index, std::byte* to, size_t bytes);

  std::vector<Stream> states_;
};

}  // namespace mixcomm::nccl
