#include "native/shm/collectives.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "control/diagnosis.h"
#include "core/caches.h"

namespace mixcomm {
namespace {

// A reduction takes one step while a rank has at most this much of its peers' data to read. On
// two ranks, one step measured faster at 4 KiB and two at 64 KiB; at 16 KiB they were level.
constexpr size_t kWholeReduceBytes = 8 << 10;
// Below this, staging a shared tensor is quicker than the second step that reading it in place
// takes: an all-reduce in place measured 0.8 times as fast at 8 KiB, and 1.3 times at 16 KiB.
constexpr size_t kDirectBytes = 16 << 10;
// An all_to_all's input of this size goes with its counts, to all ranks, which saves a step.
constexpr size_t kShortInputBytes = 4 << 10;

}  // namespace

// Bytes `at` to `at + width` of every part, as far as each part reaches.
struct ShmCollectives::Piece {
  size_t at, width;

  size_t length(const Parts& parts, int rank) const { return parts[rank].piece(at, width).length; }
  size_t offset(const Parts& parts, int rank) const { return parts[rank].piece(at, width).offset; }
};

ShmCollectives::ShmCollectives(std::byte* memory, HostHeaps& heaps, Group& group,
                               const Layout& layout, bool oversubscribed)
    : group_(group),
      shm_(memory, group, layout, oversubscribed),
      rank_(layout.local_rank(group.rank())),
      size_(layout.neighbours(group.rank()).size()),
      heaps_(heaps),
      direct_(group, shm_, heaps, rank_, size_),
      sources_(size_),
      my_counts_(2 * size_),
      counts_(size_) {
  for (int rank : layout.neighbours(group.rank()))
    world_ranks_.push_back(group.world_ranks()[rank]);
  for (int i = 1; i < size_; ++i) peers_.push_back((rank_ + i) % size_);
}

void ShmCollectives::run(const Stage& stage, const Signature& signature) {
  stage_ = &stage;
  signature_ = &signature;
  out_ = stage.out;
  in_ = stage.in;
  past_cache_ = is_output_cold();
  const uint64_t previous_call = shm_.step();
  if (const std::optional<size_t> longest = stage.uneven ? agree_on_counts() : longest_part()) {
    const bool may_be_direct = heaps_.is_in_use() && size_ > 1 && *longest >= kDirectBytes;
    if (!(may_be_direct && direct_.try_run(stage, signature, past_cache_))) run_staged(*longest);
  }
  // A rank that only sends does not wait for the others, but it stays within one call of them.
  shm_.await(previous_call);
}

// The most that one rank has for another, which is the same on all.
size_t ShmCollectives::longest_part() const {
  const Op op = stage_->op;
  const bool is_whole = op == Op::AllReduce || op == Op::Reduce || op == Op::Broadcast;
  return is_whole ? whole_bytes() : stage_->parts.longest();
}

void ShmCollectives::run_staged(size_t longest) {
  switch (stage_->op) {
    case Op::Barrier:
      shm_.open(Path::Slot, 0);
      publish_and_await();
      break;
    case Op::AllReduce:
    case Op::Reduce:
      // One root and one sender leave no work to share out.
      if ((size_ == 2 && has_root()) || whole_bytes() * (size_ - 1) <= kWholeReduceBytes) {
        reduce_whole();
      } else {
        reduce_by_parts();
      }
      break;
      // clang-format off
    case Op::Broadcast:     broadcast(); break;
    case Op::AllGather:
    case Op::Gather:        gather(); break;
    case Op::Scatter:       scatter(); break;
    case Op::AllToAll:      all_to_all(longest); break;
    case Op::ReduceScatter: reduce_scatter(); break;
    default:                throw std::logic_error("not a collective");
      // clang-format on
  }
  copies_.flush();
}

// For each piece: `fill(piece)`, publish, and on a rank that has an output, `drain(piece)`.
// Even an empty call takes one step, in which the signatures are compared.
template <class Fill, class Drain>
void ShmCollectives::stream(size_t longest, Path path, Fill fill, Drain drain) {
  const size_t width = shm_.piece_bytes(path, longest);
  size_t at = 0;
  do {
    const Piece piece{at, std::min(width, longest - at)};
    shm_.open(path, piece.width);
    fill(piece);
    publish();
    if (stage_->has_output || path == Path::Pairwise) shm_.await(shm_.step());
    if (stage_->has_output) drain(piece);
    at += piece.width;
  } while (at < longest);
}

void ShmCollectives::publish() {
  copies_.flush();
  shm_.publish(*signature_);
}

void ShmCollectives::publish_and_await() {
  publish();
  shm_.await(shm_.step());
}

void ShmCollectives::broadcast() {
  stream(
      whole_bytes(), Path::Slot,
      [&](Piece piece) {
        if (rank_ == root()) share(in_ + piece.at, piece.width);
      },
      [&](Piece piece) { copy_out(out_ + piece.at, shm_.from(root()), piece.width); });
}

// all_gather too: there every rank has an output.
void ShmCollectives::gather() {
  const Parts& parts = stage_->parts;
  stream(
      parts.longest(), path_to_all(),
      [&](Piece piece) {
        if (rank_ != root()) share(in_ + piece.at, piece.length(parts, rank_));
      },
      [&](Piece piece) {
        const auto take = [&](int rank, const std::byte* from) {
          copy_out(out_ + piece.offset(parts, rank), from, piece.length(parts, rank));
        };
        take(rank_, in_ + piece.at);
        for (int peer : peers_) take(peer, shm_.from(peer));
      });
}

void ShmCollectives::scatter() {
  const Parts& parts = stage_->parts;
  stream(
      parts.longest(), Path::Pairwise,
      [&](Piece piece) {
        if (rank_ == root()) deal(parts, piece);
      },
      [&](Piece piece) {
        const auto* from = rank_ == root() ? in_ + piece.offset(parts, rank_) : shm_.from(root());
        copy_out(out_ + piece.at, from, piece.length(parts, rank_));
      });
}

void ShmCollectives::all_to_all(size_t longest) {
  const Parts &sent = stage_->parts, &received = stage_->received;
  stream(
      longest, Path::Pairwise, [&](Piece piece) { deal(sent, piece); },
      [&](Piece piece) {
        const auto take = [&](int rank, const std::byte* from) {
          copy_out(out_ + piece.offset(received, rank), from, piece.length(received, rank));
        };
        for (int peer : peers_) take(peer, shm_.from(peer));
        take(rank_, in_ + piece.offset(sent, rank_));
      });
}

// Each rank knows only its own counts. Returns the longest part that any rank sends, or nothing if
// all inputs were short enough to come with their counts, which completes the call.
std::optional<size_t> ShmCollectives::agree_on_counts() {
  const Parts &sent = stage_->parts, &received = stage_->received;
  const size_t itemsize = signature_->dtype.size(),
               counts_bytes = std::span(my_counts_).size_bytes();
  const auto bytes_before = [&](int sender, int receiver) {
    return std::reduce(counts_[sender], counts_[sender] + receiver) * itemsize;
  };
  const auto is_short = [&](int sender) { return bytes_before(sender, size_) <= kShortInputBytes; };
  for (int rank = 0; rank < size_; ++rank) {
    my_counts_[rank] = sent[rank].length / itemsize;
    my_counts_[size_ + rank] = received[rank].length / itemsize;
  }
  counts_[rank_] = my_counts_.data();
  // Not pairwise: the data's steps would then always write to the same buffers.
  shm_.open(Path::Slot, counts_bytes + kShortInputBytes);
  std::byte* const slot = shm_.to(rank_);
  std::memcpy(slot, my_counts_.data(), counts_bytes);
  if (is_short(rank_)) {
    for (int peer : peers_) {
      copy_bytes(slot + counts_bytes + bytes_before(rank_, peer), in_ + sent[peer].offset,
                 sent[peer].length);
    }
  }
  publish_and_await();

  for (int peer : peers_) counts_[peer] = reinterpret_cast<const uint64_t*>(shm_.from(peer));
  if (auto mismatch = find_count_mismatch(counts_, world_ranks_, signature_->number)) {
    group_.fail_for_mismatch(*mismatch);
    group_.raise();
  }
  if (!is_short(rank_) || !std::ranges::all_of(peers_, is_short)) {
    uint64_t longest = 0;
    for (const uint64_t* row : counts_)
      longest = std::max(longest, *std::max_element(row, row + size_));
    return longest * itemsize;
  }
  for (int rank = 0; rank < size_; ++rank) {
    const std::byte* from = rank == rank_
                                ? in_ + sent[rank].offset
                                : shm_.from(rank) + counts_bytes + bytes_before(rank, rank_);
    copy_bytes(out_ + received[rank].offset, from, received[rank].length);
  }
  return std::nullopt;
}

void ShmCollectives::reduce_scatter() {
  const Parts& parts = stage_->parts;
  stream(
      parts.longest(), Path::Pairwise, [&](Piece piece) { deal(parts, piece); },
      [&](Piece piece) {
        collect_sources(in_ + piece.offset(parts, rank_));
        reduce(piece.length(parts, rank_), out_ + piece.at);
      });
}

// Whoever wants the result reduces everything: the fewest steps, but the most reading.
void ShmCollectives::reduce_whole() {
  stream(
      whole_bytes(), path_to_all(),
      [&](Piece piece) {
        if (rank_ != root()) share(in_ + piece.at, piece.width);
      },
      [&](Piece piece) {
        collect_sources(in_ + piece.at);
        reduce(piece.width, out_ + piece.at);
      });
}

// Each rank reduces one part, and sends the result back in the buffers that brought the inputs.
void ShmCollectives::reduce_by_parts() {
  const Parts parts(whole_bytes(), size_);
  const size_t width = shm_.piece_bytes(Path::Pairwise, parts.longest());
  for (size_t at = 0; at < parts.longest(); at += width) {
    const Piece piece{at, std::min(width, parts.longest() - at)};
    const size_t offset = piece.offset(parts, rank_), length = piece.length(parts, rank_);
    shm_.open(Path::Pairwise, piece.width);
    deal(parts, piece);
    publish_and_await();
    collect_sources(in_ + offset);

    shm_.open(Path::Pairwise, piece.width);
    if (has_root()) {
      reduce(length, rank_ == root() ? out_ + offset : shm_.to(root()));
    } else {
      reduce(length, out_ + offset, shm_.to(peers_[0]));
      for (int peer : std::span(peers_).subspan(1)) {
        copies_.add(shm_.to(peer), out_ + offset, length);
      }
    }
    publish_and_await();
    if (!stage_->has_output) continue;
    for (int peer : peers_) {
      copies_.add(out_ + piece.offset(parts, peer), shm_.from(peer), piece.length(parts, peer));
    }
  }
}

// For data that is the same for all readers. Two ranks that both send lose nothing by going
// pairwise.
ShmSegment::Path ShmCollectives::path_to_all() const {
  return size_ == 2 && !has_root() ? Path::Pairwise : Path::Slot;
}

void ShmCollectives::share(const std::byte* from, size_t bytes) {
  if (!peers_.empty()) copy_in(shm_.to(peers_[0]), from, bytes);
}

// Writes each peer's piece of the input to it.
void ShmCollectives::deal(const Parts& parts, Piece piece) {
  for (int peer : peers_) {
    copy_in(shm_.to(peer), in_ + piece.offset(parts, peer), piece.length(parts, peer));
  }
}

void ShmCollectives::copy_in(std::byte* to, const std::byte* from, size_t bytes) {
  const bool answered = !has_root() || (stage_->op == Op::Reduce && size_ > 2);
  answered ? copies_.add(to, from, bytes) : one_way_.write(to, from, bytes);
}

void ShmCollectives::copy_out(std::byte* to, const std::byte* from, size_t bytes) {
  has_root() ? copy_bytes(to, from, bytes, past_cache_) : copies_.add(to, from, bytes, past_cache_);
}

// Lines that have just been read as input are cheaper to write where they are.
bool ShmCollectives::is_output_cold() const {
  switch (stage_->op) {
    case Op::Scatter:
      return outgrows_cache(stage_->parts[rank_].length);
    case Op::AllToAll:
      return in_ != out_ && outgrows_cache(stage_->received.longest() * size_);
    default:
      return outgrows_cache(whole_bytes());
  }
}

void ShmCollectives::collect_sources(const std::byte* mine) {
  for (int peer : peers_) sources_[peer] = shm_.from(peer);
  sources_[rank_] = mine;
}

// Always in rank order, so the bits depend neither on who reduces nor on the size.
void ShmCollectives::reduce(size_t bytes, std::byte* to, std::byte* also_to) {
  stage_->reducer({sources_.data(), size_, bytes, to, also_to});
}

}  // namespace mixcomm
