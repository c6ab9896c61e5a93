// Feeds damaged bytes to all that decodes the wire, as a peer that holds the token could.
// Refusing them is fine; the sanitizers report anything else. Usage: fuzz [ROUNDS [SEED]]
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstdio>
#include <cstdlib>
#include <random>

#include "control/wire.h"
#include "native/matching_engine.h"

namespace mixcomm {
namespace {

constexpr int kStreams = 2;
constexpr size_t kCount = 1000;

std::mt19937_64 draw;

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

std::string noise(size_t length) {
  std::string bytes(length, 0);
  for (char& byte : bytes) byte = draw() % 4 ? draw() % 4 : draw();
  return bytes;
}

// Overwrites a field of `bytes`, which are a header, in one round of four.
std::string damaged(std::string bytes, bool intact) {
  while (!intact && draw() % 4 == 0) {
    constexpr uint64_t kEdges[] = {0,    1,          2,       3,          64,
                                   1024, 4 * kCount, 1 << 15, 1ull << 31, 1ull << 63};
    const uint64_t value = kEdges[draw() % std::size(kEdges)] + draw() % 3 - 1;
    const size_t width = size_t{1} << draw() % 4, at = draw() % (bytes.size() / width) * width;
    std::memcpy(&bytes[at], &value, width);
  }
  return bytes;
}

// Rank 0 of two, and the other end of its control connection.
struct Victim {
  Victim() {
    int pair[2];
    require(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0, "socketpair");
    const std::vector<int> sockets{-1, pair[0]};
    group = std::make_shared<Group>(std::make_shared<ControlMesh>(sockets), 0, std::vector{0, 1}, 0,
                                    Seconds(300));
    peer = Descriptor(pair[1]);
  }
  std::shared_ptr<Group> group;
  Descriptor peer;
};

class Listener {
 public:
  explicit Listener(int family) : socket_(socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0)) {
    sockaddr_in any{.sin_family = static_cast<sa_family_t>(family),
                    .sin_port = 0,
                    .sin_addr = {htonl(INADDR_LOOPBACK)},
                    .sin_zero = {}};
    const socklen_t length = family == AF_UNIX ? sizeof(sa_family_t) : sizeof any;
    require(bind(fd(), reinterpret_cast<sockaddr*>(&any), length) == 0, "bind");
    require(listen(fd(), 64) == 0 && getsockname(fd(), address(), &length_) == 0, "listen");
  }
  int fd() const { return socket_.get(); }
  int port() { return ntohs(reinterpret_cast<sockaddr_in*>(address())->sin_port); }
  // The caller says no more, but takes answers for as long as it is kept.
  Descriptor call(const std::string& bytes) {
    Descriptor caller(socket(address_.ss_family, SOCK_STREAM, 0));
    require(connect(caller.get(), address(), length_) == 0, "connect");
    send(caller.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
    shutdown(caller.get(), SHUT_WR);
    return caller;
  }
  void hang_up() {
    while (Descriptor(accept(fd(), nullptr, nullptr))) {
    }
  }

 private:
  sockaddr* address() { return reinterpret_cast<sockaddr*>(&address_); }
  Descriptor socket_;
  sockaddr_storage address_{};
  socklen_t length_ = sizeof address_;
};

// What rank 1 writes to its streams.
class Script {
 public:
  Script(TcpConnector::Purpose purpose, bool intact) : intact_(intact) {
    for (uint16_t stream = 0; stream < kStreams; ++stream) {
      streams[stream] = to_wire(TcpConnector::Hello{{}, 1, purpose, stream});
    }
  }

  void add(const Envelope& envelope) {
    const uint64_t bytes = envelope.payload_bytes;
    const bool striped = bytes > 0 && draw() % 2;
    Chunk chunk{std::bit_cast<Chunk::Label>(envelope),
                bytes,
                0,
                striped ? 0 : bytes,
                messages_++,
                striped ? 2u : 1u};
    put(0, chunk);
    for (; striped && chunk.offset < bytes; chunk.offset += chunk.length) {
      chunk.length = std::min(bytes - chunk.offset, Chunk::kAlignment << draw() % 6);
      put(draw() % kStreams, chunk);
    }
  }

  std::string streams[kStreams];

 private:
  void put(int stream, const Chunk& chunk) {
    if (draw() % 8 == 0) {  // One of a communicator that has been closed comes first.
      const Chunk foreign{{}, 100, 0, 100, 0, 1, 7};
      streams[stream] += damaged(to_wire(foreign), intact_) + std::string(foreign.length, 2);
    }
    streams[stream] += damaged(to_wire(chunk), intact_) + std::string(chunk.length, 1);
  }
  const bool intact_;
  uint32_t messages_ = 0;
};

class StreamFuzzer {
 public:
  // A group that has failed raises at once where it would wait for an explanation.
  StreamFuzzer() { victim_.group->abort("is being fuzzed"); }

  // Returns whether all was received.
  bool round(bool intact) {
    const bool point_to_point = draw() % 2;
    using enum TcpConnector::Purpose;
    Script script(point_to_point ? Messages : Collectives, intact);
    using enum Envelope::Kind;
    const DType dtype(Scalar::Int32);
    script.add({Eager, 4 * kCount, 0, 1, dtype, kCount});
    script.add({Rts, 0, 0, 0, dtype, kCount});
    // A real sender awaits the answer, which comes after a pass of eight packets.
    for (int i = 0; point_to_point && i < 8; ++i) script.add({Eager, 0, 0, 2, dtype, 0});
    script.add({Data, 4 * kCount});
    std::vector<Descriptor> callers;
    for (std::string& bytes : script.streams) {
      if (!intact && draw() % 16 == 0) bytes.resize(draw() % bytes.size());
      callers.push_back(ours_.call(bytes));
    }
    if (!intact && draw() % 16 == 0) callers.clear();
    const TcpConnector::Address peer{"127.0.0.1", "127.0.0.1", theirs_.port()};
    auto connector = std::make_unique<TcpConnector>(0, std::vector{ours_.fd()},
                                                    std::vector{peer, peer}, kStreams);
    connector->accept_callers();
    Transport transport(0, {0, 1}, 0, layout_, memory_, std::move(connector));
    TcpEndpoint endpoint(*victim_.group, BackendId::None, kStreams);
    bool received = false;
    try {
      received =
          point_to_point ? receive_messages(transport, endpoint) : reduce(transport, endpoint);
    } catch (const std::exception& error) {
      require(!intact, error.what());
    }
    theirs_.hang_up();
    return received;
  }

 private:
  static constexpr int kPasses = 64;

  bool receive_messages(Transport& transport, TcpEndpoint& endpoint) {
    HostHeaps heaps(flags_.data(), 0, 1);
    MatchingEngine matching(transport, heaps, *victim_.group, layout_, &endpoint,
                            [](Transfer&, bool) {});
    std::vector<int32_t> tensors[2] = {std::vector<int32_t>(kCount), std::vector<int32_t>(kCount)};
    std::deque<Transfer> receives;
    for (int tag : {0, 1}) {
      Buffer buffer;
      buffer.data = reinterpret_cast<std::byte*>(tensors[tag].data());
      buffer.count = kCount;
      buffer.dtype = DType(Scalar::Int32);
      receives.push_back({false, 1, tag, buffer, Flat::for_writing(buffer)});
    }
    matching.post(receives[0]);
    for (int pass = 0; pass < kPasses && !matching.idle(); ++pass) matching.progress();
    matching.post(receives[1]);
    return matching.idle() && tensors[0] == std::vector(kCount, 0x01010101);
  }

  bool reduce(Transport& transport, TcpEndpoint& endpoint) {
    StripedChannel channel(endpoint, 1, transport.connections(1).collectives);
    const Reducer sum = kernels().find_reducer(Scalar::Int32, Reduction::Sum);
    std::vector<int32_t> x(kCount);
    auto* data = reinterpret_cast<std::byte*>(x.data());
    for (const size_t bytes : {4 * kCount, size_t{0}, 4 * kCount}) {
      for (int pass = 0; !channel.is_receiving() || !channel.pull(); ++pass) {
        Poller poller;
        channel.watch_receiving(poller);
        poller.look();
        const auto head = channel.is_receiving() ? std::nullopt : channel.peek();
        if (pass == kPasses || (head && head->total != bytes)) return false;
        if (head) channel.receive(*head, data, sum, data);
      }
    }
    return x == std::vector(kCount, 0x02020202);
  }

  Victim victim_;
  Listener ours_{AF_UNIX}, theirs_{AF_INET};
  const Layout layout_{{0, 1}};
  const std::shared_ptr<Mapping> memory_ =
      std::make_shared<Mapping>(std::nullopt, Transport::bytes_for(1));
  Mapping flags_{std::nullopt, HostHeaps::bytes_for(1)};
};

void fuzz_control_channel() {
  Victim victim;
  victim.group->set_logging(true);
  for (int frame = 0; frame < 20; ++frame) {
    const uint32_t length = draw() % 2 ? draw() % 40 : sizeof(CloseMessage);
    const uint64_t group = draw() % 4 ? 0 : ClockSync::kGroup;
    const uint32_t type = draw() % (static_cast<int>(Frame::Type::Left) + 1);
    const std::string header = to_wire(group) + to_wire(length) + to_wire(type);
    const std::string bytes = damaged(header, draw() % 4) + noise(length);
    send(victim.peer.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
}

void fuzz_diagnoses() {
  std::vector<PeerStatus> peers;
  for (int rank = 0; rank < 3; ++rank) {
    const std::string bytes = noise(sizeof(Position));
    std::string_view unread = bytes;
    peers.push_back({rank, take<Position>(unread), rank == 0 || draw() % 2, noise(9)});
  }
  const Signature call = peers[0].position->last;
  find_mismatch(peers, call.number);
  require(!explain_stalled_call(peers, {}, 0, call, Seconds(1)).failure.ranks.empty(), "blame");
}

}  // namespace
}  // namespace mixcomm

int main(int argc, char** argv) {
  using namespace mixcomm;
  const long rounds = argc > 1 ? std::atol(argv[1]) : 20'000;
  draw.seed(argc > 2 ? std::atol(argv[2]) : 1);
  StreamFuzzer streams;
  long accepted = 0;
  for (long round = 0; round < rounds; ++round) {
    if (round % 100 == 0) require(streams.round(true), "intact messages are received");
    accepted += streams.round(false);
    fuzz_diagnoses();
    if (round % 10 == 0) fuzz_control_channel();
  }
  std::printf("%ld rounds of damaged wire input: %ld refused\n", rounds, rounds - accepted);
}
