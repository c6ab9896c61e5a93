#pragma once

#include "native/tcp/framing.h"
#include "nccl_plugin/connection.h"

namespace mixcomm::nccl {

// A stream takes the next chunk whenever it has room, so a slow one gets few.
class Sender final : public Connection {
 public:
  Sender(Streams streams, Workers& workers, std::span<Traffic> traffic);
  ~Sender() override { close(); }

 private:
  struct Stream {
    Outbox outbox;
    bool idle = true;  // whether no worker will come to it; guarded by `mutex_`

    uint32_t segments = 0;  // that the peer's host had sent on it, at `heard`
    Clock::time_point heard = Clock::now();
  };

  void serve(size_t index) override;
  void on_post(Request& request) override;
  void check(const Request& request) override;
  bool take_chunk(Stream& stream);
  size_t chunk_bytes() const;

  std::vector<Stream> states_;
  // These three are guarded by `mutex_`.
  uint32_t queued_ = 0;   // how many messages `on_post` has seen
  uint32_t dealing_ = 0;  // the first of them that has chunks left
  size_t backlog_ = 0;    // their bytes, less those of finished chunks

  size_t last_woken_ = 0;
  Clock::time_point next_check_;
};

}  // namespace mixcomm::nccl
