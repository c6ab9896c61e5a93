#pragma once

#include <memory>
#include <vector>

#include "native/schedule.h"
#include "native/shm/collectives.h"
#include "native/tcp/striped_channel.h"
#include "native/transport.h"

namespace mixcomm {

// Carries out a Schedule on the calling thread: over TCP between hosts, in shared memory within
// one.
class TcpCollectives final : Steps {
 public:
  TcpCollectives(Group& group, const Layout& layout, ShmCollectives& shm, Transport& transport,
                 TcpEndpoint& endpoint);

  void run(const FlatCall& flat);
  // A root that only sent may not yet have seen that the others made the same call.
  bool last_call_confirmed() const { return !late_; }
  void confirm_last_call();
  void close();

 private:
  struct Peer {
    std::optional<StripedChannel> channel;  // to another host
    // The messages of this step that have the channel.
    const Send* sending = nullptr;
    const Receive* receiving = nullptr;
  };
  // A message of an earlier call, which the next exchange receives ahead of its own.
  struct Late {
    Receive receive;
    Signature signature;
  };

  void exchange(std::span<const Send> sends, std::span<const Receive> receives) override;
  void receive_later(int peer) override;
  void within_host(const Stage& stage) override { shm_.run(stage, *signature_); }
  void copy(std::byte* to, const std::byte* from, size_t bytes) override;
  void clear(std::byte* to, size_t bytes) override;
  void combine(Reducer reducer, std::byte* to, const std::byte* first, const std::byte* second,
               size_t bytes) override;
  std::byte* scratch(size_t bytes) override;

  void average(Stage call);
  bool sum_may_overflow_bfloat16(const Stage& call);
  void average_in_float32(const Stage& call, const Conversions& conversions);
  void finish_exchange(int width);
  bool advance(const Send& send, int width);
  bool advance(const Receive& receive);
  void verify(const Chunk& head, const Receive& receive);
  bool await_sockets(bool spins);

  Group& group_;
  ShmCollectives& shm_;
  const int streams_;
  Schedule schedule_;
  Wakeup wakeup_;
  std::vector<Peer> peers_;
  std::vector<const Send*> sends_;
  std::vector<const Receive*> receives_;
  std::optional<Late> late_;
  std::vector<std::byte> scratch_;
  std::vector<std::byte> widened_;  // one segment of an average, in float32
  Poller poller_{&wakeup_};
  Clock::time_point signals_checked_;
  const Call* call_ = nullptr;
  const Signature* signature_ = nullptr;
};

}  // namespace mixcomm
