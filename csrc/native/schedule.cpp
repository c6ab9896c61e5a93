#include "native/schedule.h"

#include <bit>
#include <stdexcept>
#include <utility>

namespace mixcomm {
namespace {

// A step takes about as long as this many bytes do: 30 µs, at 10 Gbit/s.
constexpr size_t kStepBytes = 32 << 10;
// Doubling needs a spare copy of the tensor, and reduces only once all of it has arrived.
constexpr size_t kLongestDoubling = 256 << 10;
// Long tensors go through trees and rings in segments, which bounds the scratch memory and lets
// a tree's levels work at the same time.
constexpr size_t kTreeSegmentBytes = 1 << 20, kRingSegmentBytes = 4 << 20;
// More senders than this at once would overflow a switch's buffers.
constexpr int kMostPeersAtOnce = 16;

// Calls `body(at, width)` for each segment, and once for an empty tensor.
template <class Body>
void for_segments(size_t bytes, size_t segment_bytes, Body body) {
  size_t at = 0;
  do {
    body(at, std::min(segment_bytes, bytes - at));
  } while ((at += segment_bytes) < bytes);
}

}  // namespace

Schedule::Schedule(const Layout& layout, int rank, Steps& steps)
    : layout_(layout),
      steps_(steps),
      rank_(rank),
      hosts_(layout.hosts()),
      host_(layout.host_of(rank)),
      local_rank_(layout.local_rank(rank)),
      local_size_(layout.neighbours(rank).size()) {}

void Schedule::run(const Stage& call) {
  if (call.op == Op::Broadcast && call.bytes <= kTreeSegmentBytes) {
    return broadcast_by_doubling(call);
  }
  // Data flows one way in these, which would leave its senders unaware of the others.
  if (call.root != Signature::kNoRoot) barrier();
  switch (call.op) {
      // clang-format off
    case Op::Barrier:       return barrier();
    case Op::AllReduce:     return all_reduce(call.out, call.bytes, call.reducer);
    case Op::AllGather:     return all_gather(call);
    case Op::ReduceScatter: return reduce_scatter(call);
    case Op::AllToAll:      return all_to_all(call);
    case Op::Broadcast:     return broadcast(call);
    case Op::Reduce:        return reduce(call);
    case Op::Gather:
    case Op::Scatter:       return gather_or_scatter(call);
    default:                throw std::logic_error("not a collective");
      // clang-format on
  }
}

void Schedule::barrier() {
  all_reduce(nullptr, 0, kernels().find_reducer(Scalar::UInt8, Reduction::BOr));
}

// Each host first reduces within itself, so its link carries what it would with one rank.
void Schedule::all_reduce(std::byte* x, size_t bytes, Reducer reducer) {
  if (doubling_beats_ring(bytes, 2)) {
    return all_reduce_by_doubling(x, bytes, reducer, steps_.scratch(bytes));
  }
  const int rails = layout_.fewest_on_a_host();
  const Parts shares(bytes, rails);
  const Extent mine = shares[local_rank_];
  std::byte* share = x + mine.offset;
  within_host(
      {.op = Op::ReduceScatter, .out = share, .in = x, .reducer = reducer, .parts = shares});
  if (local_rank_ < rails) all_reduce_in_ring(share, mine.length, reducer);
  within_host({.op = Op::AllGather, .out = x, .in = share, .parts = shares});
}

void Schedule::all_reduce_by_doubling(std::byte* x, size_t bytes, Reducer reducer,
                                      std::byte* spare) {
  const bool leads = local_rank_ == 0;
  within_host({Op::Reduce, 0, leads, x, x, bytes, reducer});
  if (leads) double_among_hosts(x, bytes, reducer, spare);
  within_host({Op::Broadcast, 0, !leads, x, x, bytes});
}

// Recursive doubling. Hosts beyond a power of two hand their data to a partner, and wait.
void Schedule::double_among_hosts(std::byte* x, size_t bytes, Reducer reducer, std::byte* spare) {
  const int core = std::bit_floor(static_cast<unsigned>(hosts_));
  if (host_ >= core) {
    send({rank_on(0, host_ - core), x, bytes});
    return receive({rank_on(0, host_ - core), x, bytes});
  }
  const bool has_partner = host_ + core < hosts_;
  if (has_partner) receive({rank_on(0, host_ + core), x, bytes, reducer, x});
  for (int bit = 1; bit < core; bit *= 2) {
    const int peer = rank_on(0, host_ ^ bit);
    swap({peer, x, bytes}, {peer, spare, bytes});
    // In the same order on both sides, or NaNs and signed zeros could differ.
    const bool second = host_ & bit;
    steps_.combine(reducer, x, second ? spare : x, second ? x : spare, bytes);
  }
  if (has_partner) send({rank_on(0, host_ + core), x, bytes});
}

// In the first lap each block gathers its contributions; in the second, it is passed round.
void Schedule::all_reduce_in_ring(std::byte* x, size_t bytes, Reducer reducer) {
  const Parts blocks(bytes, hosts_);
  const int next = rank_on(local_rank_, host_at(1)), previous = rank_on(local_rank_, host_at(-1));
  for (int step = 0; step < 2 * (hosts_ - 1); ++step) {
    const Extent out = blocks[host_at(-step)], in = blocks[host_at(-step - 1)];
    std::byte* to = x + in.offset;
    swap({next, x + out.offset, out.length},
         {previous, to, in.length, step < hosts_ - 1 ? reducer : nullptr, to});
  }
}

void Schedule::all_gather(const Stage& call) {
  const Extent mine = call.parts[rank_];
  steps_.copy(call.out + mine.offset, call.in, mine.length);
  if (doubling_beats_ring(call.bytes, 1)) {
    const size_t end = mine.offset + mine.length;
    steps_.clear(call.out, mine.offset);
    steps_.clear(call.out + end, call.bytes - end);
    return all_reduce_by_doubling(call.out, call.bytes,
                                  kernels().find_reducer(Scalar::UInt8, Reduction::BOr),
                                  steps_.scratch(call.bytes));
  }
  for (int step = 0; step < hosts_ - 1; ++step) {
    for (int rail = local_rank_; rail < layout_.most_on_a_host(); rail += local_size_) {
      const Extent out = owned(call.parts, rail, host_at(-step));
      const Extent in = owned(call.parts, rail, host_at(-step - 1));
      sends_.push_back({rank_on(rail, host_at(1)), call.out + out.offset, out.length});
      receives_.push_back({rank_on(rail, host_at(-1)), call.out + in.offset, in.length});
    }
    exchange_listed();
  }
  for (int host = 0; host < hosts_ && local_size_ > 1; ++host) {
    for (int first = 0; first < std::ssize(layout_.members(host)); first += local_size_) {
      Parts parts;
      for (int i = 0; i < local_size_; ++i) parts.add(owned(call.parts, first + i, host));
      const std::byte* carried = call.out + parts[local_rank_].offset;
      within_host({.op = Op::AllGather, .out = call.out, .in = carried, .parts = parts});
    }
  }
}

void Schedule::reduce_scatter(const Stage& call) {
  if (hosts_ > 1 && !doubling_beats_ring(call.bytes, 1)) {
    return for_segments(call.parts.longest(), kRingSegmentBytes,
                        [&](size_t at, size_t width) { reduce_scatter_in_ring(call, at, width); });
  }
  std::byte* whole = steps_.scratch(2 * call.bytes);
  steps_.copy(whole, call.in, call.bytes);
  all_reduce_by_doubling(whole, call.bytes, call.reducer, whole + call.bytes);
  steps_.copy(call.out, whole + call.parts[rank_].offset, call.parts[rank_].length);
}

// The parts bound for one host go once round the ring, and each host adds its sum on the way.
void Schedule::reduce_scatter_in_ring(const Stage& call, size_t at, size_t width) {
  const int rails = layout_.most_on_a_host(), turns = (rails + local_size_ - 1) / local_size_;
  std::byte* const scratch = steps_.scratch(2 * turns * width);
  std::vector<Send> onward;
  for (int step = 0; step < hosts_; ++step) {
    const int target = host_at(-step - 1);
    sends_ = std::exchange(onward, {});
    for (int turn = 0; turn < turns; ++turn) {
      const int rail = turn * local_size_ + local_rank_;
      Parts parts;
      for (int i = 0; i < local_size_; ++i) {
        parts.add(owned(call.parts, turn * local_size_ + i, target).piece(at, width));
      }
      const Extent mine = parts[local_rank_];
      std::byte* slot = scratch + (2 * turn + step % 2) * width;
      within_host({Op::ReduceScatter, call.root, true, slot, call.in, 0, call.reducer, parts});
      if (rail >= rails) continue;
      const std::byte* sum = local_size_ > 1 ? slot : call.in + mine.offset;
      if (step > 0) {
        std::byte* to = target == host_ && mine.length > 0 ? call.out + at : slot;
        receives_.push_back({rank_on(rail, host_at(-1)), to, mine.length, call.reducer, sum});
        sum = to;
      }
      onward.push_back({rank_on(rail, host_at(1)), sum, mine.length});
    }
    exchange_listed();
  }
}

void Schedule::broadcast(const Stage& call) {
  const Tree tree = this->tree(call.root, call.bytes);
  const bool carries = rank_ == tree.local;
  const std::byte* data = call.has_output ? call.out : call.in;
  for_segments(call.bytes, tree.segment_bytes, [&](size_t at, size_t width) {
    if (carries) {
      if (tree.parent >= 0) receive({tree.parent, call.out + at, width});
      for (int child : tree.children) sends_.push_back({child, data + at, width});
      exchange_listed();
    }
    within_host({Op::Broadcast, layout_.local_rank(tree.local), !carries,
                 carries ? nullptr : call.out + at, data + at, width});
  });
}

// A dissemination barrier. Its messages include the edges of a binomial tree, which carry the data.
void Schedule::broadcast_by_doubling(const Stage& call) {
  const int place = place_below(call.root), leader = layout_.local_rank(carrier(call.root, host_));
  const bool leads = local_rank_ == leader;
  // The output stays as it was until this rank has heard from all.
  std::byte* const landing =
      leads && call.has_output && hosts_ > 2 ? steps_.scratch(call.bytes) : call.out;
  const std::byte* data = call.has_output ? landing : call.in;
  within_host({Op::Barrier});
  for (int distance = 1; leads && distance < hosts_; distance *= 2) {
    const bool gives = place < distance && place + distance < hosts_;
    const bool gets = distance <= place && place < 2 * distance;
    const Send out{carrier(call.root, host_at(distance)), data, gives ? call.bytes : 0};
    const Receive in{carrier(call.root, host_at(-distance)), landing, gets ? call.bytes : 0};
    // A root with neighbours must hear from everyone for their sake.
    if (place == 0 && local_size_ == 1 && 2 * distance >= hosts_) {
      send(out);
      steps_.receive_later(in.peer);
    } else {
      swap(out, in);
    }
  }
  if (landing != call.out) steps_.copy(call.out, landing, call.bytes);
  within_host({Op::Broadcast, leader, !leads, leads ? nullptr : call.out, data, call.bytes});
}

void Schedule::reduce(const Stage& call) {
  const Tree tree = this->tree(call.root, call.bytes);
  const bool carries = rank_ == tree.local;
  for_segments(call.bytes, tree.segment_bytes, [&](size_t at, size_t width) {
    std::byte* to = call.has_output ? call.out + at : steps_.scratch(width);
    within_host({Op::Reduce, layout_.local_rank(tree.local), carries, to, call.in + at, width,
                 call.reducer});
    if (!carries) return;
    const std::byte* sum = local_size_ > 1 ? to : call.in + at;
    // The smallest subtree is ready first.
    for (auto child = tree.children.rbegin(); child != tree.children.rend(); ++child) {
      receive({*child, to, width, call.reducer, std::exchange(sum, to)});
    }
    if (tree.parent >= 0) send({tree.parent, sum, width});
  });
}

// Every byte has one place to go, so it goes there directly.
void Schedule::gather_or_scatter(const Stage& call) {
  const bool gathers = call.op == Op::Gather;
  const Extent mine = call.parts[rank_];
  if (layout_.host_of(call.root) != host_) {
    return gathers ? send({call.root, call.in, mine.length})
                   : receive({call.root, call.out, mine.length});
  }
  if (local_size_ > 1) {
    within_host({call.op, layout_.local_rank(call.root), call.has_output, call.out, call.in,
                 call.bytes, nullptr, local_parts(call.parts)});
  } else {
    steps_.copy(call.out + (gathers ? mine.offset : 0), call.in + (gathers ? 0 : mine.offset),
                mine.length);
  }
  for (int peer = 0; rank_ == call.root && peer < layout_.ranks(); ++peer) {
    if (layout_.host_of(peer) == host_) continue;
    const auto [offset, length] = call.parts[peer];
    gathers ? receives_.push_back({peer, call.out + offset, length})
            : sends_.push_back({peer, call.in + offset, length});
  }
  exchange_listed();
}

void Schedule::all_to_all(const Stage& call) {
  const int ranks = layout_.ranks();
  const bool small = !call.uneven && call.bytes <= kMostPeersAtOnce * kStepBytes;
  for (int distance = 1; distance < ranks; ++distance) {
    const int to = (rank_ + distance) % ranks, from = (rank_ + ranks - distance) % ranks;
    const Extent out = call.parts[to], in = call.received[from];
    if (layout_.host_of(to) != host_) sends_.push_back({to, call.in + out.offset, out.length});
    if (layout_.host_of(from) != host_)
      receives_.push_back({from, call.out + in.offset, in.length});
    if (!small && distance % kMostPeersAtOnce == 0) exchange_listed();
  }
  exchange_listed();
  if (local_size_ == 1) {
    const Extent mine = call.parts[rank_];
    return steps_.copy(call.out + call.received[rank_].offset, call.in + mine.offset, mine.length);
  }
  within_host({call.op, call.root, true, call.out, call.in, call.bytes, nullptr,
               local_parts(call.parts), local_parts(call.received), call.uneven});
}

// `laps` is how often the data would go round the ring.
bool Schedule::doubling_beats_ring(size_t bytes, int laps) const {
  const auto hosts = static_cast<unsigned>(hosts_);
  const size_t rounds = std::bit_width(hosts) - 1 + (std::has_single_bit(hosts) ? 0 : 2);
  return bytes <= kLongestDoubling &&
         rounds * (kStepBytes + bytes) < laps * (hosts - 1) * (kStepBytes + bytes / hosts);
}

// A binomial tree has the fewest levels. A chain sends each byte over each link once, and is
// quicker when filling it takes less time than the tree's extra copies.
Schedule::Tree Schedule::tree(int root, size_t bytes) const {
  const int place = place_below(root);
  const auto rank_at = [&](int at) { return carrier(root, host_at(at - place)); };
  const int levels = std::bit_width(static_cast<unsigned>(hosts_ - 1));
  const bool chain = hosts_ > 2 && (levels - 1) * bytes > (hosts_ - 2) * kTreeSegmentBytes;
  Tree tree{rank_at(place), -1, {}, hosts_ > 2 ? kTreeSegmentBytes : kRingSegmentBytes};
  if (place > 0) tree.parent = rank_at(chain ? place - 1 : place & (place - 1));
  const int span = chain ? 2 : place == 0 ? 1 << levels : place & -place;
  for (int bit = span / 2; bit > 0; bit /= 2) {
    if (place + bit < hosts_) tree.children.push_back(rank_at(place + bit));
  }
  return tree;
}

int Schedule::rank_on(int rail, int host) const {
  const std::vector<int>& members = layout_.members(host);
  return members[rail % members.size()];
}

// The rank that sends and receives for `host` in a call with this root.
int Schedule::carrier(int root, int host) const {
  return host == layout_.host_of(root) ? root : rank_on(0, host);
}

// The part of `host`'s local rank `rail`, which is empty if there is no such rank.
Extent Schedule::owned(const Parts& parts, int rail, int host) const {
  const std::vector<int>& members = layout_.members(host);
  return rail < std::ssize(members) ? parts[members[rail]] : Extent{};
}

Parts Schedule::local_parts(const Parts& parts) const {
  Parts local;
  for (int rank : layout_.members(host_)) local.add(parts[rank]);
  return local;
}

void Schedule::within_host(const Stage& stage) {
  if (local_size_ > 1) steps_.within_host(stage);
}

void Schedule::exchange_listed() {
  if (!sends_.empty() || !receives_.empty()) steps_.exchange(sends_, receives_);
  sends_.clear();
  receives_.clear();
}

}  // namespace mixcomm
