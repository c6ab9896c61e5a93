// Ranks as threads of one process, on one mapping, so that ThreadSanitizer can follow the
// shared-memory protocol. Each rank has two communicators, on a thread each, which share its
// transport. All ranks draw the same random calls, and check every result.
#include <netinet/in.h>
#include <sys/socket.h>

#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>

#include "native/native.h"
#include "native/p2p_progress.h"
#include "native/shm/collectives.h"
#include "runtime/engine.h"

namespace mixcomm {
namespace {

using Tensor = std::vector<int32_t>;

constexpr int kCalls = 120;
constexpr int kCommunicators = 2, kStreams = 2;
// Within a header, one piece, a whole packet, and many pieces.
constexpr size_t kCounts[] = {0, 1, 5, 700, 8000, 40'000};

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

Buffer buffer_of(Tensor& tensor) {
  Buffer buffer;
  buffer.data = reinterpret_cast<std::byte*>(tensor.data());
  buffer.count = tensor.size();
  buffer.dtype = DType(Scalar::Int32);
  return buffer;
}

Tensor ramp(size_t count, int start, int step = 1) {
  Tensor tensor(count);
  for (size_t i = 0; i < count; ++i) tensor[i] = start + step * i;
  return tensor;
}

// `Native` on one host, but on memory that is not mapped once for each rank.
struct SharedMemory final : Backend, std::enable_shared_from_this<SharedMemory> {
  SharedMemory(std::byte* memory, Transport& transport, Group& group, const Layout& layout)
      : Backend(backend_named("native"), group.shared_from_this(), Envelope::kEagerLimit),
        size(group.size()),
        heaps(memory + ShmSegment::bytes_for(size), group.rank(), size),
        shm(memory, heaps, group, layout, true),
        p2p(transport, heaps, group, layout, nullptr, true) {}

  void run(const FlatCall& flat) override { shm.run(Stage::of(flat, size), flat.call.signature); }
  std::shared_ptr<Request> post(std::vector<Transfer> transfers, bool async) override {
    begin_on_host(transfers, async);
    return p2p.post(shared_from_this(), std::move(transfers), async);
  }
  void flush() override { p2p.flush(); }
  void stop() override { p2p.stop(); }

  const int size;
  HostHeaps heaps;
  ShmCollectives shm;
  P2pProgress p2p;
};

class Rank {
 public:
  // `memory` is null for `tcp`.
  Rank(std::shared_ptr<Group> group, std::shared_ptr<Transport> transport, const Layout& layout,
       std::byte* memory)
      : rank_(group->rank()),
        size_(group->size()),
        group_(std::move(group)),
        engine_(std::make_shared<Engine>(group_)) {
    if (memory) {
      backend_ = std::make_shared<SharedMemory>(memory, *transport, *group_, layout);
    } else {
      backend_ = std::make_shared<Native>(backend_named("tcp"), group_, layout, std::nullopt, true,
                                          transport);
    }
    engine_->adopt(backend_);
    shared_.seed(7 + group_->channel().id());
  }

  void make_random_calls() {
    group_->set_logging(true);
    for (int i = 0; i < kCalls; ++i) {
      const size_t count = kCounts[shared_() % std::size(kCounts)];
      const auto op = static_cast<Op>(static_cast<int>(Op::Barrier) + shared_() % 10);
      op == Op::Send ? pass_round(count, i) : collective(op, count, shared_() % size_, i);
    }
  }

  void disagree() {
    Tensor x(rank_ == 1 ? 4 : 3);
    Call call = call_of(Op::AllReduce, x.size(), Signature::kNoRoot);
    call.in = call.out = buffer_of(x);
    try {
      engine_->run(call, *backend_);
      require(false, "a mismatch raises");
    } catch (const Failed& failed) {
      failed.mark_seen();
      require(failed.failure().cause == Failure::Cause::Mismatch, "a mismatch is named");
    }
  }

  void close() { engine_->close(); }

 private:
  static Call call_of(Op op, size_t count, int root) {
    const bool reduces = op == Op::AllReduce || op == Op::Reduce || op == Op::ReduceScatter;
    Call call;
    call.signature = {.count = op == Op::Barrier ? 0 : count,
                      .dtype = DType(Scalar::Int32),
                      .root = root,
                      .op = op,
                      .reduction = reduces ? Reduction::Sum : Reduction::None};
    return call;
  }

  void collective(Op op, size_t count, int root, int salt) {
    const size_t whole = count * size_;
    const int mine = rank_ * count, sum_of_ranks = size_ * (size_ - 1) / 2;
    const bool is_root = rank_ == root;
    const bool rooted =
        op == Op::Reduce || op == Op::Broadcast || op == Op::Gather || op == Op::Scatter;
    Call call = call_of(op, whole, rooted ? root : Signature::kNoRoot);
    Tensor x = ramp(whole, salt + rank_), out, expected;
    if (op == Op::AllReduce || op == Op::Reduce) {
      expected = ramp(whole, size_ * salt + sum_of_ranks, size_);
    } else if (op == Op::ReduceScatter) {
      expected = ramp(count, size_ * (salt + mine) + sum_of_ranks, size_);
    } else if (op == Op::Broadcast) {
      expected = ramp(whole, salt + root);
    } else if (op == Op::Scatter) {
      expected = ramp(count, salt + root + mine);
    } else if (op == Op::AllGather || op == Op::Gather) {
      x = ramp(count, salt + mine);
      expected = ramp(whole, salt);
    } else if (op == Op::AllToAll) {
      for (size_t i = 0; i < whole; ++i) expected.push_back(salt + i / count + mine + i % count);
    }
    out.resize(expected.size());
    Tensor& result = op == Op::AllReduce || op == Op::Reduce ? x : out;
    const bool from_root = op == Op::Broadcast || op == Op::Scatter;
    if (op != Op::Barrier && (is_root || !from_root)) call.in = buffer_of(x);
    if (op == Op::Broadcast                    ? !is_root
        : op == Op::Reduce || op == Op::Gather ? is_root
                                               : op != Op::Barrier) {
      call.out = buffer_of(result);
    }

    if (own_() % 2) {
      engine_->run(call, *backend_);
    } else {
      finish(*engine_->submit(call, *backend_));
    }
    require(!call.out || result == expected, name_in(kOpNames, op).c_str());
  }

  // By polling, by a callback or by waiting.
  void finish(Request& request) {
    if (own_() % 4 == 0) {
      const auto called = std::make_shared<std::atomic<bool>>(false);
      request.on_done({[called] { *called = true; }});
      while (!*called) std::this_thread::yield();
    }
    while (own_() % 64 && !request.test()) std::this_thread::yield();
    request.wait();
  }

  // The progress thread and a collective run at the same time.
  void pass_round(size_t count, int salt) {
    const int next = (rank_ + 1) % size_, previous = (rank_ + size_ - 1) % size_;
    Tensor x = ramp(count, salt + rank_), out(count);
    std::vector<Transfer> transfers;
    transfers.push_back({false, own_() % 2 ? previous : Transfer::kAnyPeer, salt, buffer_of(out)});
    transfers.push_back({true, next, salt, buffer_of(x)});
    const std::shared_ptr<Request> request = backend_->post(std::move(transfers), true);
    collective(Op::AllReduce, 5, 0, salt);
    finish(*request);
    require(out == ramp(count, salt + previous), "send and recv");
  }

  const int rank_, size_;
  std::minstd_rand shared_, own_{static_cast<unsigned>(rank_) + 100};
  std::shared_ptr<Group> group_;
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Backend> backend_;
};

// Adds its address to `addresses`.
Descriptor listen_on_loopback(std::vector<TcpConnector::Address>& addresses) {
  Descriptor listener = bound_socket("127.0.0.1");
  sockaddr_in address{};
  socklen_t length = sizeof address;
  require(listen(listener.get(), 64) == 0 &&
              getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &length) == 0,
          "listen");
  addresses.push_back({"127.0.0.1", "127.0.0.1", ntohs(address.sin_port)});
  return listener;
}

void run_job(int size, bool over_tcp) {
  std::vector sockets(size, std::vector<int>(size, -1));
  for (int a = 0; a < size; ++a) {
    for (int b = 0; b < a; ++b) {
      int pair[2];
      require(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0, "socketpair");
      sockets[a][b] = pair[0];
      sockets[b][a] = pair[1];
    }
  }
  std::vector<int> names(size);
  std::iota(names.begin(), names.end(), 0);
  const Layout layout(over_tcp ? names : std::vector<int>(size));
  std::vector<TcpConnector::Address> addresses;
  std::vector<Descriptor> listeners;
  for (int rank = 0; rank < size; ++rank) listeners.push_back(listen_on_loopback(addresses));
  const Mapping segments(std::nullopt, kCommunicators * Native::bytes_for(size));
  auto rings = std::make_shared<Mapping>(std::nullopt, Transport::bytes_for(size));

  std::vector<std::shared_ptr<Transport>> transports;
  std::vector<Transport::Use> uses;  // The first transport to close would take the rings from all.
  std::deque<Rank> ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (over_tcp) rings = std::make_shared<Mapping>(std::nullopt, Transport::bytes_for(1));
    transports.push_back(std::make_shared<Transport>(
        0, names, rank, layout, rings,
        std::make_unique<TcpConnector>(rank, std::vector{listeners[rank].get()}, addresses,
                                       kStreams)));
    uses.push_back(transports.back()->use());
    transports.back()->start_tending();
    const auto mesh = std::make_shared<ControlMesh>(sockets[rank]);
    for (int i = 0; i < kCommunicators; ++i) {
      ranks.emplace_back(std::make_shared<Group>(mesh, 10 * i, names, rank, Seconds(300)),
                         transports.back(), layout,
                         over_tcp ? nullptr : segments.data() + i * Native::bytes_for(size));
    }
  }
  std::barrier together(ranks.size());
  std::vector<std::jthread> threads;
  for (Rank& rank : ranks) {
    threads.emplace_back([&] {
      rank.make_random_calls();
      together.arrive_and_wait();
      rank.disagree();
      rank.close();
    });
  }
}

}  // namespace
}  // namespace mixcomm

int main() {
  mixcomm::register_backend({"native"});
  mixcomm::register_backend({"tcp"});
  // They share one pool of workers, so some calls are deferred.
  for (const auto& [size, over_tcp] : {std::pair{2, false}, {3, false}, {5, false}, {3, true}}) {
    mixcomm::run_job(size, over_tcp);
    std::printf("%d ranks as threads, %s: %d calls were right on each communicator\n", size,
                over_tcp ? "over TCP" : "in shared memory", mixcomm::kCalls);
  }
}
