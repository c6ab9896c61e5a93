#include "core/call.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <string>

#include "core/hash.h"
#include "core/parts.h"

namespace mixcomm {
namespace {

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  const auto spell = []<class Part>(const Part& part) -> std::string {
    if constexpr (std::is_integral_v<Part>) {
      return std::to_string(part);
    } else {
      return part;
    }
  };
  throw std::invalid_argument((spell(parts) + ...));
}

size_t sum_of(const std::vector<size_t>& counts) {
  return std::reduce(counts.begin(), counts.end());
}

// For a call between this rank's `part` and the `whole`, which only a root may have.
void set_parts(Call& call, int rank, size_t ranks, const Buffer& part, const char* part_name,
               const std::optional<Buffer>& whole, const char* whole_name) {
  std::vector<size_t>& counts = call.counts;
  if (!counts.empty() && counts[rank] != part.count) {
    refuse("counts[", rank, "] is ", counts[rank], ", but ", part_name, " has ", part.count,
           " elements");
  }
  const size_t total = counts.empty() ? part.count * ranks : sum_of(counts);
  if (whole && whole->count != total) {
    if (!counts.empty()) {
      refuse(whole_name, " has ", whole->count, " elements, but counts add up to ", total);
    }
    refuse(whole_name, " has ", whole->count, " elements, but ", ranks, " ranks with ", part.count,
           " in ", part_name, " need ", total);
  }
  call.signature.count = total;
  if (std::ranges::adjacent_find(counts, std::not_equal_to()) == counts.end()) counts.clear();
  call.signature.counts_digest = counts.empty() ? 0 : hash_of(counts) | 1;
}

void check_split(const std::vector<size_t>& counts, const char* name, size_t ranks,
                 const Buffer& whole, const char* whole_name) {
  if (counts.empty() && whole.count % ranks != 0) {
    refuse(whole_name, " has ", whole.count, " elements, which ", ranks,
           " ranks cannot share evenly: pass ", name);
  }
  if (!counts.empty() && sum_of(counts) != whole.count) {
    refuse(name, " add up to ", sum_of(counts), ", but ", whole_name, " has ", whole.count,
           " elements");
  }
}

void set_all_to_all_parts(Call& call, int rank, size_t ranks) {
  const Buffer &out = *call.out, &in = *call.in;
  std::vector<size_t>&sent = call.counts, &received = call.recv_counts;
  check_split(sent, "send_counts", ranks, in, "x");
  check_split(received, "recv_counts", ranks, out, "out");
  if (sent.empty() && received.empty()) {
    if (out.count != in.count) refuse("out has ", out.count, " elements, but x has ", in.count);
    call.signature.count = in.count;
    return;
  }
  if (sent.empty()) sent.assign(ranks, in.count / ranks);
  if (received.empty()) received.assign(ranks, out.count / ranks);
  if (sent[rank] != received[rank]) {
    refuse("this rank sends itself ", sent[rank], " elements by send_counts, but expects ",
           received[rank], " by recv_counts");
  }
  // These counts differ from rank to rank, and no rank knows the size of the whole.
  call.signature.count = 0;
  call.signature.counts_digest = 1;
}

}  // namespace

bool Call::is_in_place(int rank, int ranks) const {
  switch (signature.op) {
    case Op::AllGather:
    case Op::Gather:
      return in->data == out->data + Parts(counts, signature, ranks)[rank].offset;
    case Op::ReduceScatter:
    case Op::Scatter:
      return out->data == in->data + Parts(counts, signature, ranks)[rank].offset;
    default:
      return in->data == out->data && counts.empty();
  }
}

void Call::set_sizes(int rank, int ranks) {
  switch (signature.op) {
    case Op::AllGather:
    case Op::Gather:
      return set_parts(*this, rank, ranks, *in, "x", out, "out");
    case Op::ReduceScatter:
    case Op::Scatter:
      return set_parts(*this, rank, ranks, *out, "out", in, "x");
    case Op::AllToAll:
      return set_all_to_all_parts(*this, rank, ranks);
    default:
      signature.count = out ? out->count : in ? in->count : 0;
  }
}

}  // namespace mixcomm
