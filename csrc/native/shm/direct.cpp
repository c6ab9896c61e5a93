#include "native/shm/direct.h"

#include "kernels/copies.h"

namespace mixcomm {
namespace {

constexpr uint64_t kNoOffer = UINT64_MAX;
// Among more than two ranks, a result is passed on in pieces that are still in the L1 or L2 cache.
constexpr size_t kResultPieceBytes = 32 << 10;

bool is_reduced_in_place(const Stage& stage) {
  return stage.op == Op::AllReduce || stage.op == Op::Reduce;
}

bool is_read_by_peers(const Stage& stage, int rank) {
  if (stage.op == Op::Broadcast || stage.op == Op::Scatter) return rank == stage.root;
  return stage.op != Op::Gather || rank != stage.root;
}

// Where the data for `reader` begins in the input.
size_t start_for(const Stage& stage, int reader, int ranks) {
  if (is_reduced_in_place(stage)) return Parts(stage.bytes, ranks)[reader].offset;
  const bool is_dealt =
      stage.op == Op::AllToAll || stage.op == Op::Scatter || stage.op == Op::ReduceScatter;
  return is_dealt ? stage.parts[reader].offset : 0;
}

// Peers must find a reduction's output at its input, and an all_to_all's elsewhere.
bool can_offer(const Stage& stage) {
  if (is_reduced_in_place(stage)) return !stage.has_output || stage.out == stage.in;
  return stage.op != Op::AllToAll || stage.out != stage.in;
}

}  // namespace

bool DirectCollectives::try_run(const Stage& stage, const Signature& signature, bool past_cache) {
  const bool is_read = is_read_by_peers(stage, rank_);
  const std::optional<uint64_t> offset =
      is_read && can_offer(stage) ? heaps_.offset_of(stage.in) : std::nullopt;
  try {
    if (!exchange_offers(stage, signature, is_read ? offset : 0)) return false;
    run(stage, past_cache);
    finish(signature);
    return true;
  } catch (...) {
    const bool is_written = is_reduced_in_place(stage) && stage.has_output;
    if (offset) is_written ? heaps_.revoke_writing(stage.out, stage.bytes) : heaps_.revoke();
    throw;
  }
}

bool DirectCollectives::exchange_offers(const Stage& stage, const Signature& signature,
                                        std::optional<uint64_t> offset) {
  shm_.open(ShmSegment::Path::Slot, size_ * sizeof(uint64_t));
  auto* offers = reinterpret_cast<uint64_t*>(shm_.to(rank_));
  for (int reader = 0; reader < size_; ++reader) {
    offers[reader] = offset ? *offset + start_for(stage, reader, size_) : kNoOffer;
  }
  shm_.publish(signature);
  if (!offset) return false;  // A root that only sends then still need not wait.
  shm_.await(shm_.step());
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    const uint64_t offer = reinterpret_cast<const uint64_t*>(shm_.from(peer))[rank_];
    if (offer == kNoOffer) return false;
    inputs_[peer] = heaps_.address(peer, offer);
  }
  inputs_[rank_] = stage.in + start_for(stage, rank_, size_);
  return true;
}

void DirectCollectives::run(const Stage& stage, bool past_cache) {
  if (is_reduced_in_place(stage)) return reduce_my_part(stage);
  if (!stage.has_output) return;
  switch (stage.op) {
    case Op::Broadcast:
      return copy_bytes(stage.out, inputs_[stage.root], stage.bytes, past_cache);
    case Op::Scatter:
      return copy_bytes(stage.out, inputs_[stage.root], stage.parts[rank_].length, past_cache);
    case Op::ReduceScatter:
      return stage.reducer({inputs_.data(), size_, stage.parts[rank_].length, stage.out});
    default:
      const Parts& parts = stage.op == Op::AllToAll ? stage.received : stage.parts;
      CopyBatch copies;
      for (int i = 0; i < size_; ++i) {
        const int from = (rank_ + i) % size_;
        copies.add(stage.out + parts[from].offset, inputs_[from], parts[from].length, past_cache);
      }
      copies.flush();
  }
}

// The result goes into the lines that have just been read, in every tensor that wants it.
void DirectCollectives::reduce_my_part(const Stage& stage) {
  const auto tensor_of = [&](int rank) { return const_cast<std::byte*>(inputs_[rank]); };
  const size_t length = Parts(stage.bytes, size_)[rank_].length;
  if (stage.root != Signature::kNoRoot) {
    return stage.reducer({inputs_.data(), size_, length, tensor_of(stage.root)});
  }
  const size_t piece = size_ == 2 ? length : kResultPieceBytes;
  for (size_t at = 0; at < length; at += piece) {
    const size_t bytes = std::min(piece, length - at);
    stage.reducer({inputs_.data(), size_, bytes, tensor_of(rank_), tensor_of((rank_ + 1) % size_)});
    for (int i = 2; i < size_; ++i) {
      copy_bytes(tensor_of((rank_ + i) % size_), inputs_[rank_], bytes);
    }
    for (const std::byte*& input : inputs_) input += bytes;
  }
}

void DirectCollectives::finish(const Signature& signature) {
  shm_.open(ShmSegment::Path::Slot, 0);
  shm_.publish(signature);
  shm_.await(shm_.step());
  for (int peer = 0; peer < size_; ++peer) {
    if (!heaps_.has_revoked(peer)) continue;
    group_.failure().await([] { return false; });  // That rank is about to say why.
    group_.raise();
  }
}

}  // namespace mixcomm
