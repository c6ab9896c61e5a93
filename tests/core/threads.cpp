// Ranks as threads of one process, on one mapping, so that ThreadSanitizer can follow the
// shared-memory protocol. All ranks draw the same random calls, and check every result.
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

constexpr int kCalls = 400;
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
  SharedMemory(std::byte* memory, Group& group, const Layout& layout)
      : Backend(backend_named("native"), group.shared_from_this(), Envelope::kEagerLimit),
        size(group.size()),
        heaps(memory + ShmSegment::bytes_for(size) + MatchingEngine::bytes_for(size), group.rank(),
              size),
        shm(memory, heaps, group, layout, true),
        p2p(memory + ShmSegment::bytes_for(size), heaps, group, layout, nullptr, true) {}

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
  Rank(const std::vector<int>& sockets, int rank, std::byte* memory)
      : rank_(rank), size_(sockets.size()) {
    std::vector<int> ranks(size_);
    std::iota(ranks.begin(), ranks.end(), 0);
    group_ = std::make_shared<Group>(std::make_shared<ControlMesh>(sockets), 0, ranks, rank,
                                     Seconds(300));
    engine_ = std::make_shared<Engine>(group_);
    backend_ = std::make_shared<SharedMemory>(memory, *group_, Layout(std::vector<int>(size_)));
    engine_->adopt(backend_);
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
  std::minstd_rand shared_{7}, own_{static_cast<unsigned>(rank_) + 100};
  std::shared_ptr<Group> group_;
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<SharedMemory> backend_;
};

void run_job(int size) {
  std::vector sockets(size, std::vector<int>(size, -1));
  for (int a = 0; a < size; ++a) {
    for (int b = 0; b < a; ++b) {
      int pair[2];
      require(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0, "socketpair");
      sockets[a][b] = pair[0];
      sockets[b][a] = pair[1];
    }
  }
  const Mapping memory(std::nullopt, Native::bytes_for(size));
  std::barrier together(size);
  std::vector<std::jthread> threads;
  for (int number = 0; number < size; ++number) {
    threads.emplace_back([&, number] {
      Rank rank(sockets[number], number, memory.data());
      together.arrive_and_wait();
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
  // They share one pool of workers, so with five ranks some calls are deferred.
  for (int size : {2, 3, 5}) {
    mixcomm::run_job(size);
    std::printf("%d ranks as threads: %d calls were right\n", size, mixcomm::kCalls);
  }
}
