// Collectives among several hosts, as sequences of steps. Nothing here knows of a transport.
#pragma once

#include <span>
#include <vector>

#include "core/layout.h"
#include "native/stage.h"

namespace mixcomm {

struct Send {
  int peer;
  const std::byte* data;
  size_t bytes;
};

struct Receive {
  int peer;
  std::byte* data;
  size_t bytes;
  // If set, `data` becomes the reduction of `mine` and what arrives.
  Reducer reducer = nullptr;
  const std::byte* mine = nullptr;
};

// What a schedule is made of. Each returns when this rank's share of it is done.
class Steps {
 public:
  // Messages to and from other hosts, in flight together. Those of one pair keep their order.
  virtual void exchange(std::span<const Send> sends, std::span<const Receive> receives) = 0;
  // Returns at once. The empty message that `peer` sends next is received in the next call.
  virtual void receive_later(int peer) = 0;
  // A collective among this host's ranks, by their local ranks.
  virtual void within_host(const Stage& stage) = 0;

  virtual void copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
  virtual void clear(std::byte* to, size_t bytes) = 0;
  virtual void combine(Reducer, std::byte* to, const std::byte* first, const std::byte* second,
                       size_t bytes) = 0;
  // Memory that lasts until the next request.
  virtual std::byte* scratch(size_t bytes) = 0;

 protected:
  ~Steps() = default;
};

// One rank's steps. No rank finishes without having heard, at first or second hand, from all
// others: empty messages are sent too. So every rank learns of a mismatch. Only the root of a
// short broadcast may leave the last of them to its next call.
//
// A *rail* is a set of ranks, one on each host, that carry a share of the data between hosts.
// Rail i holds each host's local rank i; on a host with fewer ranks, some carry several rails.
class Schedule {
 public:
  Schedule(const Layout& layout, int rank, Steps& steps);

  void run(const Stage& call);

 private:
  struct Tree {
    int local;   // this host's rank in it
    int parent;  // -1 for the root
    std::vector<int> children;
    size_t segment_bytes;
  };

  void barrier();
  void all_reduce(std::byte* x, size_t bytes, Reducer reducer);
  void all_reduce_by_doubling(std::byte* x, size_t bytes, Reducer reducer, std::byte* spare);
  void double_among_hosts(std::byte* x, size_t bytes, Reducer reducer, std::byte* spare);
  void all_reduce_in_ring(std::byte* x, size_t bytes, Reducer reducer);
  void all_gather(const Stage& call);
  void reduce_scatter(const Stage& call);
  void reduce_scatter_in_ring(const Stage& call, size_t at, size_t width);
  void broadcast(const Stage& call);
  void broadcast_by_doubling(const Stage& call);
  void reduce(const Stage& call);
  void gather_or_scatter(const Stage& call);
  void all_to_all(const Stage& call);

  bool doubling_beats_ring(size_t bytes, int laps) const;
  Tree tree(int root, size_t bytes) const;
  int host_at(int distance) const { return ((host_ + distance) % hosts_ + hosts_) % hosts_; }
  int rank_on(int rail, int host) const;
  int place_below(int root) const { return (host_ - layout_.host_of(root) + hosts_) % hosts_; }
  int carrier(int root, int host) const;
  Extent owned(const Parts& parts, int rail, int host) const;
  Parts local_parts(const Parts& parts) const;

  void within_host(const Stage& stage);
  void send(const Send& message) { steps_.exchange({&message, 1}, {}); }
  void receive(const Receive& message) { steps_.exchange({}, {&message, 1}); }
  void swap(const Send& out, const Receive& in) { steps_.exchange({&out, 1}, {&in, 1}); }
  void exchange_listed();

  const Layout& layout_;
  Steps& steps_;
  const int rank_, hosts_, host_, local_rank_, local_size_;
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
};

}  // namespace mixcomm
