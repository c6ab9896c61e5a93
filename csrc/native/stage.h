#pragma once

#include "core/parts.h"
#include "kernels/kernels.h"
#include "runtime/backend.h"

namespace mixcomm {

// A collective as the algorithms see it: a whole call, or one stage of it within a host.
struct Stage {
  Op op;
  int root = Signature::kNoRoot;
  bool has_output = true;
  std::byte* out = nullptr;
  const std::byte* in = nullptr;
  size_t bytes = 0;  // of the whole tensor
  Reducer reducer = nullptr;
  Parts parts = {};     // of the whole tensor; for all_to_all, those sent
  Parts received = {};  // for all_to_all
  bool uneven = false;  // an all_to_all in which each rank knows only its own parts

  static Stage of(const FlatCall& flat, int ranks) {
    const Call& call = flat.call;
    const Signature& signature = call.signature;
    return {signature.op,
            signature.root,
            call.out.has_value(),
            flat.out,
            flat.in,
            signature.count * signature.dtype.size(),
            signature.reduction == Reduction::None
                ? nullptr
                : kernels().find_reducer(signature.dtype.scalar(), signature.reduction),
            Parts(call.counts, signature, ranks),
            Parts(call.recv_counts, signature, ranks),
            !call.recv_counts.empty()};
  }
};

}  // namespace mixcomm
