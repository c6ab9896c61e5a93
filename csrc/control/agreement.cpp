#include "control/agreement.h"

#include <cstring>

#include "control/diagnosis.h"

namespace mixcomm {
namespace {

// The signature of an uneven all_to_all cannot hold its counts, which differ by rank.
void compare_counts(Group& group, const Call& call) {
  std::vector<uint64_t> mine(call.counts.begin(), call.counts.end());
  mine.insert(mine.end(), call.recv_counts.begin(), call.recv_counts.end());
  const std::string bytes(reinterpret_cast<const char*>(mine.data()), mine.size() * sizeof mine[0]);
  for (int peer = 0; peer < group.size(); ++peer) {
    if (peer != group.rank()) group.messenger().send(peer, {bytes, {}});
  }
  std::vector<std::vector<uint64_t>> counts(group.size(), mine);
  std::vector<const uint64_t*> rows;
  for (int peer = 0; peer < group.size(); ++peer) {
    if (peer != group.rank()) {
      std::string theirs = group.messenger().receive(peer).bytes;
      theirs.resize(bytes.size());
      std::memcpy(counts[peer].data(), theirs.data(), theirs.size());
    }
    rows.push_back(counts[peer].data());
  }
  if (auto failure = find_count_mismatch(rows, group.world_ranks(), call.signature.number)) {
    group.fail_for_mismatch(*failure);
    group.raise();
  }
}

}  // namespace

void await_agreement(Group& group, const Call& call) {
  // Each message carries its sender's signature. A rank passes a round only if it agrees with twice
  // as many ranks as before, so none passes the last unless all agree.
  const int rank = group.rank(), size = group.size();
  for (int distance = 1; distance < size; distance *= 2) {
    group.messenger().send((rank + distance) % size, {});
    group.messenger().receive((rank + size - distance) % size);
  }
  if (!call.recv_counts.empty()) compare_counts(group, call);
}

}  // namespace mixcomm
