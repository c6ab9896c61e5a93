#include "collectives/on_board.h"

#include <algorithm>
#include <cstring>

#include "control/diagnosis.h"

namespace mixcomm {
namespace {

size_t tune(const char* name, size_t fallback) {
  const char* v = getenv(name);
  return v ? atol(v) : fallback;
}
const size_t kPieceBytes = tune("T_PIECE", 64 << 10);
const size_t kWholeReduceBytes = tune("T_WHOLE", 8 << 10);
const size_t kPastCacheBytes = tune("T_PAST", 8 << 20);

// The lane in `writer`'s slot that is meant for `reader`. A rank needs none for itself.
size_t lane_of(int writer, int reader) { return reader - (reader > writer); }

size_t piece_width(size_t lanes) {
  return std::min(kPieceBytes,
                  Board::kSlotBytes / std::max<size_t>(lanes, 1) / kCacheLine * kCacheLine);
}

void copy_bytes(std::byte* to, const std::byte* from, size_t bytes) {
  if (bytes > 0 && to != from) kernels().copy(to, from, bytes);
}

}  // namespace

// Bytes `at` to `at + width` of every part, as far as each part reaches.
struct BoardCollectives::Piece {
  size_t at, width, slot_bytes;

  size_t length_in(size_t part) const { return part > at ? std::min(width, part - at) : 0; }
};

BoardCollectives::BoardCollectives(std::byte* memory, Group& group, bool crowded)
    : group_(group),
      board_(memory, group, crowded),
      rank_(group.rank()),
      size_(group.size()),
      sources_(size_) {
  for (int i = 1; i < size_; ++i) peers_.push_back((rank_ + i) % size_);
}

void BoardCollectives::run(const FlatCall& flat) {
  call_ = &flat.call;
  out_ = flat.out;
  in_ = flat.in;
  const uint64_t previous_call = board_.step();
  switch (call_->signature.op) {
    case Op::AllReduce:
    case Op::Reduce:
      whole_bytes() * (size_ - 1) <= kWholeReduceBytes ? reduce_whole() : reduce_by_parts();
      break;
      // clang-format off
    case Op::Barrier:       barrier(); break;
    case Op::Broadcast:     broadcast(); break;
    case Op::AllGather:
    case Op::Gather:        gather(); break;
    case Op::Scatter:       scatter(); break;
    case Op::AllToAll:      all_to_all(); break;
    case Op::ReduceScatter: reduce_scatter(); break;
    default:                throw std::logic_error("not a collective");
      // clang-format on
  }
  // A rank that only sends does not wait for the others, but it stays within one call of them.
  board_.await(previous_call);
}

// For each piece: `fill(slot, piece)`, publish, and on a rank that receives, `drain(piece)`.
// Even an empty call takes one step, in which the signatures are compared.
template <class Fill, class Drain>
void BoardCollectives::stream(size_t longest, Lanes lanes, Fill fill, Drain drain) {
  const size_t lane_count = lanes == Lanes::One ? 1 : size_ - 1;
  const size_t full_width = piece_width(lane_count);
  const bool receives = call_->out && !(call_->signature.op == Op::Scatter && rank_ == root());
  size_t at = 0;
  do {
    const size_t width = std::min(full_width, longest - at);
    const Piece piece{at, width, width * lane_count};
    fill(board_.claim(piece.slot_bytes), piece);
    board_.publish(call_->signature);
    if (receives) {
      board_.await(board_.step());
      drain(piece);
    }
    at += width;
  } while (at < longest);
}

void BoardCollectives::barrier() {
  board_.claim(0);
  board_.publish(call_->signature);
  board_.await(board_.step());
}

void BoardCollectives::broadcast() {
  stream(
      whole_bytes(), Lanes::One,
      [&](std::byte* slot, Piece piece) {
        if (rank_ == root()) copy_bytes(slot, in_ + piece.at, piece.width);
      },
      [&](Piece piece) {
        copy_out(out_ + piece.at, board_.slot(root(), piece.slot_bytes), piece.width);
      });
}

// all_gather too: there every rank has an output.
void BoardCollectives::gather() {
  const Parts parts = this->parts();
  stream(
      parts.longest(), Lanes::One,
      [&](std::byte* slot, Piece piece) {
        if (rank_ != root()) copy_bytes(slot, in_ + piece.at, piece.length_in(parts.length(rank_)));
      },
      [&](Piece piece) {
        const auto take = [&](int rank, const std::byte* from) {
          copy_out(out_ + parts.offset(rank) + piece.at, from, piece.length_in(parts.length(rank)));
        };
        take(rank_, in_ + piece.at);
        for (int peer : peers_) take(peer, board_.slot(peer, piece.slot_bytes));
      });
}

void BoardCollectives::scatter() {
  const Parts parts = this->parts();
  const size_t my_length = parts.length(rank_);
  stream(
      parts.longest(), Lanes::PerPeer,
      [&](std::byte* slot, Piece piece) {
        if (rank_ != root()) return;
        for (int peer : peers_) {
          copy_bytes(slot + lane_of(rank_, peer) * piece.width, in_ + parts.offset(peer) + piece.at,
                     piece.length_in(parts.length(peer)));
        }
        copy_out(out_ + piece.at, in_ + parts.offset(rank_) + piece.at, piece.length_in(my_length));
      },
      [&](Piece piece) {
        copy_out(out_ + piece.at,
                 board_.slot(root(), piece.slot_bytes) + lane_of(root(), rank_) * piece.width,
                 piece.length_in(my_length));
      });
}

void BoardCollectives::all_to_all() {
  const Parts sent = parts(), received(call_->recv_counts, call_->signature, size_);
  stream(
      call_->counts.empty() ? sent.longest() : agree_on_counts(), Lanes::PerPeer,
      [&](std::byte* slot, Piece piece) {
        for (int peer : peers_) {
          copy_bytes(slot + lane_of(rank_, peer) * piece.width, in_ + sent.offset(peer) + piece.at,
                     piece.length_in(sent.length(peer)));
        }
      },
      [&](Piece piece) {
        const auto take = [&](int rank, const std::byte* from) {
          copy_out(out_ + received.offset(rank) + piece.at, from,
                   piece.length_in(received.length(rank)));
        };
        take(rank_, in_ + sent.offset(rank_) + piece.at);
        for (int peer : peers_) {
          take(peer, board_.slot(peer, piece.slot_bytes) + lane_of(peer, rank_) * piece.width);
        }
      });
}

// Each rank knows only its own counts. Returns the longest part that any rank sends.
size_t BoardCollectives::agree_on_counts() {
  const size_t bytes = 2 * size_ * sizeof(uint64_t);
  auto* mine = reinterpret_cast<uint64_t*>(board_.claim(bytes));
  std::ranges::copy(call_->recv_counts, std::ranges::copy(call_->counts, mine).out);
  board_.publish(call_->signature);
  board_.await(board_.step());

  std::vector<const uint64_t*> counts;
  uint64_t longest = 0;
  for (int rank = 0; rank < size_; ++rank) {
    counts.push_back(reinterpret_cast<const uint64_t*>(board_.slot(rank, bytes)));
    longest = std::max(longest, *std::max_element(counts.back(), counts.back() + size_));
  }
  if (auto mismatch = find_count_mismatch(counts, group_.world_ranks(), call_->signature.number)) {
    group_.fail(std::move(*mismatch));
    group_.raise();
  }
  return longest * call_->signature.dtype.size();
}

void BoardCollectives::reduce_scatter() {
  const Parts parts = this->parts();
  stream(
      parts.longest(), Lanes::PerPeer,
      [&](std::byte* slot, Piece piece) {
        for (int peer : peers_) {
          copy_bytes(slot + lane_of(rank_, peer) * piece.width, in_ + parts.offset(peer) + piece.at,
                     piece.length_in(parts.length(peer)));
        }
      },
      [&](Piece piece) {
        for (int peer : peers_) {
          sources_[peer] = board_.slot(peer, piece.slot_bytes) + lane_of(peer, rank_) * piece.width;
        }
        sources_[rank_] = in_ + parts.offset(rank_) + piece.at;
        reduce(piece.length_in(parts.length(rank_)), out_ + piece.at);
      });
}

// Whoever wants the result reduces everything: the fewest steps, but the most reading.
void BoardCollectives::reduce_whole() {
  stream(
      whole_bytes(), Lanes::One,
      [&](std::byte* slot, Piece piece) {
        if (rank_ != root()) copy_bytes(slot, in_ + piece.at, piece.width);
      },
      [&](Piece piece) {
        for (int peer : peers_) sources_[peer] = board_.slot(peer, piece.slot_bytes);
        sources_[rank_] = in_ + piece.at;
        reduce(piece.width, out_ + piece.at);
      });
}

// Each rank reduces one part and shares the result. A slot has a lane per rank: the owner's lane
// carries its result for one piece, and the others its input for the next, so a piece costs one
// step rather than two.
void BoardCollectives::reduce_by_parts() {
  const size_t whole = whole_bytes();
  const size_t part = round_up((whole + size_ - 1) / size_, kCacheLine);
  const size_t width = std::min(part, piece_width(size_));
  const size_t slot_bytes = width * size_;
  const auto start = [&](int rank, size_t at) { return std::min(whole, rank * part + at); };
  const auto length = [&](int rank, size_t at) {
    return start(rank, std::min(part, at + width)) - start(rank, std::min(part, at));
  };

  for (size_t next = 0; next < part + width; next += width) {
    std::byte* slot = board_.claim(slot_bytes);
    const size_t at = next - width;
    if (next > 0) {
      for (int peer : peers_) sources_[peer] = board_.slot(peer, slot_bytes) + rank_ * width;
      sources_[rank_] = in_ + start(rank_, at);
      reduce(length(rank_, at), slot + rank_ * width, out_ ? out_ + start(rank_, at) : nullptr);
    }
    for (int peer : peers_)
      copy_bytes(slot + peer * width, in_ + start(peer, next), length(peer, next));
    board_.publish(call_->signature);
    board_.await(board_.step());
    if (next == 0 || !out_) continue;
    for (int peer : peers_) {
      copy_bytes(out_ + start(peer, at), board_.slot(peer, slot_bytes) + peer * width,
                 length(peer, at));
    }
  }
}

// Always in rank order, so the bits do not depend on who reduces, or on the size.
void BoardCollectives::reduce(size_t bytes, std::byte* to, std::byte* also_to) {
  const Signature& signature = call_->signature;
  const Reducer reducer = kernels().find_reducer(signature.dtype.scalar(), signature.reduction);
  reducer({sources_.data(), size_, bytes, to, also_to});
}

void BoardCollectives::copy_out(std::byte* to, const std::byte* from, size_t bytes) const {
  if (call_->out->bytes() < kPastCacheBytes || in_ == out_) return copy_bytes(to, from, bytes);
  if (bytes > 0 && to != from) kernels().copy_past_cache(to, from, bytes);
}

}  // namespace mixcomm
