#include "control/diagnosis.h"

#include <algorithm>
#include <cstdio>
#include <map>
#include <set>

namespace mixcomm {
namespace {

// Long lists help nobody; `.ranks` has them all.
constexpr size_t kMostListed = 8;

std::string name_call(uint32_t number) { return "call " + std::to_string(number); }

std::string format_seconds(Seconds seconds) {
  char text[32];
  std::snprintf(text, sizeof text, "%.1f s", seconds.count());
  return text;
}

// Ranks that have the same thing to say, in order of first appearance.
class Tally {
 public:
  void add(const std::string& statement, int rank) {
    auto bucket = std::ranges::find(buckets_, statement, &Bucket::statement);
    if (bucket == buckets_.end()) bucket = buckets_.insert(bucket, {statement, {}});
    bucket->ranks.insert(std::ranges::upper_bound(bucket->ranks, rank), rank);
  }

  size_t size() const { return buckets_.size(); }

  std::vector<int> ranks() const { return outside_buckets_above(SIZE_MAX); }
  // The one rule for blame when ranks disagree: all but a strict majority, if there is one.
  std::vector<int> outside_majority() const { return outside_buckets_above(ranks().size() / 2); }

  std::string list() const {
    std::string text;
    for (size_t i = 0; i < std::min(size(), kMostListed); ++i) {
      text += "\n  " + name_ranks(buckets_[i].ranks) + ": " + buckets_[i].statement;
    }
    return size() > kMostListed ? text + "\n  ..." : text;
  }

 private:
  struct Bucket {
    std::string statement;
    std::vector<int> ranks;
  };

  std::vector<int> outside_buckets_above(size_t size) const {
    std::vector<int> ranks;
    for (const Bucket& bucket : buckets_) {
      if (bucket.ranks.size() > size) continue;
      ranks.insert(ranks.end(), bucket.ranks.begin(), bucket.ranks.end());
    }
    std::ranges::sort(ranks);
    return ranks;
  }

  std::vector<Bucket> buckets_;
};

// Says in words what differs, where the calls show it only as a checksum.
std::string explain_digests(std::vector<Signature> calls) {
  if (calls[0].op == Op::AllToAll) return "";
  for (Signature& call : calls) call.counts_digest = 0;
  if (std::ranges::count(calls, calls[0]) != std::ssize(calls)) return "";
  return calls[0].op == Op::AllReduce
             ? "\n  Their lists differ in the tensors' sizes, dtypes or order."
             : "\n  Their counts differ: every rank must pass the same list.";
}

std::string at_call_site(const PeerStatus& peer) {
  return peer.call_site && !peer.call_site->empty() ? " at " + *peer.call_site : "";
}

std::map<int, std::string> call_sites(std::span<const PeerStatus> peers) {
  std::map<int, std::string> sites;
  for (const PeerStatus& peer : peers) {
    if (peer.call_site && !peer.call_site->empty()) sites[peer.world_rank] = *peer.call_site;
  }
  return sites;
}

// Whether no rank can have finished `call` before all had entered it.
bool needs_everyone(const Signature& call) {
  const bool launched = backend_info(call.backend).stream_ordered;
  const bool moves_nothing = call.op > Op::Barrier && call.count == 0;
  return !call.rejected && call.root == Signature::kNoRoot && !launched && !moves_nothing;
}

// What is known of a rank that does not answer: its earlier answers, or our own finished calls.
std::string last_seen(const PeerStatus& silent, const PeerStatus& self) {
  const Signature* last = silent.position ? &silent.position->last : nullptr;
  for (uint32_t back = 2; !last && self.position && back <= Position::kWindow; ++back) {
    const Signature* call = self.position->find(self.position->next - back);
    if (call && needs_everyone(*call)) last = call;
  }
  if (!last) return "";
  return last->op == Op::Init
             ? ", last seen in init"
             : ", last seen in " + name_call(last->number) + ", " + last->describe();
}

std::string describe_position(const PeerStatus& peer, const PeerStatus& self) {
  if (!peer.answered)
    return "no answer (" + describe(peer.condition, peer.host) + ")" + last_seen(peer, self);
  const Signature& last = peer.position->last;
  const std::string now =
      (peer.position->is_waiting ? "alive and waiting" : "alive") + at_call_site(peer);
  if (last.op == Op::Init) return now + ", with no collective made yet";
  return now + ", last entered " + name_call(last.number) + ", " + last.describe();
}

// The one rule for blame in quarrels between pairs: those that are in all, or else those in any.
template <class Party>
std::vector<Party> parties_to(const std::vector<std::pair<Party, Party>>& pairs) {
  std::map<Party, size_t> counts;
  for (const auto& [first, second] : pairs) {
    ++counts[first];
    if (second != first) ++counts[second];
  }
  std::vector<Party> in_any, in_all;
  for (const auto& [party, count] : counts) {
    in_any.push_back(party);
    if (count == pairs.size()) in_all.push_back(party);
  }
  return in_all.empty() ? in_any : in_all;
}

using HostPair = std::pair<std::string, std::string>;

// A host that nobody reaches may just be down, so its links are not among these.
std::map<HostPair, Condition> faulty_links(std::span<const LinkReport> links) {
  std::set<std::string> up;
  for (const LinkReport& link : links) {
    if (link.condition != Condition::Unreachable) up.insert(link.to);
  }
  std::map<HostPair, Condition> faults;
  for (const auto& [from, to, condition] : links) {
    if (condition == Condition::LosesFullPackets ||
        (condition == Condition::Unreachable && up.contains(to))) {
      Condition& fault = faults[std::minmax(from, to)];
      fault = std::max(fault, condition);
    }
  }
  return faults;
}

// Nothing in the result depends on the rank that asks, but for `waited`.
std::optional<Stall> blame_network(std::span<const PeerStatus> peers,
                                   std::span<const LinkReport> links, const std::string& waited) {
  if (std::ranges::any_of(peers, is_of_process, &PeerStatus::condition)) return std::nullopt;
  std::map<std::string, std::vector<int>> ranks_on;
  for (const PeerStatus& peer : peers) ranks_on[peer.host].push_back(peer.world_rank);
  const auto name = [&](const std::string& host) {
    return name_ranks(ranks_on[host]) + " on " + host;
  };
  std::vector<HostPair> pairs;
  std::string details;
  for (const auto& [hosts, fault] : faulty_links(links)) {
    if (hosts.first == hosts.second || !ranks_on.contains(hosts.first) ||
        !ranks_on.contains(hosts.second))
      continue;
    pairs.push_back(hosts);
    if (pairs.size() > kMostListed) continue;
    details +=
        "\n  between " + name(hosts.first) + " and " + name(hosts.second) +
        (fault == Condition::Unreachable
             ? ", packets are lost in one direction or both: check the routes, firewalls and load"
             : ", small packets arrive but large ones are lost: check the MTU of cards and "
               "switches");
  }
  if (pairs.empty()) return std::nullopt;
  Failure failure{Failure::Cause::Network, {}, waited + " for the network at ", call_sites(peers)};
  for (size_t named = 0; const std::string& host : parties_to(pairs)) {
    if (named < kMostListed) failure.message += (named++ ? " and " : "") + host;
    failure.ranks.insert(failure.ranks.end(), ranks_on[host].begin(), ranks_on[host].end());
  }
  std::ranges::sort(failure.ranks);
  failure.message += ":" + details + (pairs.size() > kMostListed ? "\n  ..." : "");
  return Stall{std::move(failure), false};
}

// `otherwise`, unless all the peers that do not answer are starved.
Failure::Cause cause_of_silence(std::span<const PeerStatus> peers, Failure::Cause otherwise) {
  std::set<Condition> conditions;
  for (const PeerStatus& peer : peers) {
    if (!peer.answered) conditions.insert(peer.condition);
  }
  return conditions == std::set{Condition::Starved} ? Failure::Cause::Starved : otherwise;
}

bool is_busy(const PeerStatus& peer) { return peer.answered && !peer.position->is_waiting; }

// `awaited` are the ranks that this one needs. Those that wait too are probably victims: of a
// silent rank anywhere in the group, or else of an awaited one that is busy with something else.
Stall explain(std::span<const PeerStatus> peers, int me, const std::vector<int>& awaited,
              const std::string& waited) {
  std::vector<int> silent, busy, all;
  Tally listed;
  for (int rank : awaited) {
    const PeerStatus& peer = peers[rank];
    listed.add(describe_position(peer, peers[me]), peer.world_rank);
    all.push_back(peer.world_rank);
    if (!peer.answered) {
      silent.push_back(peer.world_rank);
    } else if (is_busy(peer)) {
      busy.push_back(peer.world_rank);
    }
  }
  for (const PeerStatus& peer : peers) {
    if (peer.answered || !busy.empty() || std::ranges::count(all, peer.world_rank)) continue;
    listed.add(describe_position(peer, peers[me]), peer.world_rank);
    silent.push_back(peer.world_rank);
  }
  std::vector<int> blamed = !silent.empty() ? silent : !busy.empty() ? busy : all;
  std::ranges::sort(blamed);
  std::string message = waited + " for " + name_ranks(blamed) + ":" + listed.list();
  if (const std::string place = at_call_site(peers[me]); !place.empty()) {
    message += "\n  " + name_ranks({peers[me].world_rank}) + " waits" + place;
  }
  const Failure::Cause cause =
      silent.empty() ? Failure::Cause::Timeout : cause_of_silence(peers, Failure::Cause::Timeout);
  return {{cause, blamed, message, call_sites(peers)}, silent.empty() && busy.empty()};
}

}  // namespace

std::vector<int> outside_majority(const std::map<int, std::string>& statements) {
  Tally tally;
  for (const auto& [rank, statement] : statements) tally.add(statement, rank);
  return tally.outside_majority();
}

std::optional<Failure> find_mismatch(std::span<const PeerStatus> peers, uint32_t number) {
  for (uint32_t at = number - Position::kWindow + 1; at != number + 1; ++at) {
    Tally tally;
    std::vector<Signature> calls;
    for (const PeerStatus& peer : peers) {
      if (const Signature* call = peer.position ? peer.position->find(at) : nullptr) {
        tally.add(call->describe(), peer.world_rank);
        calls.push_back(*call);
      }
    }
    if (tally.size() < 2) continue;
    std::vector<int> odd = tally.outside_majority();
    std::string message = "ranks disagree on " + name_call(at);
    if (odd.size() < tally.ranks().size()) message += ", with " + name_ranks(odd) + " out of line";
    message = message + ":" + tally.list() + explain_digests(std::move(calls));
    return Failure{Failure::Cause::Mismatch, std::move(odd), message};
  }
  return std::nullopt;
}

Failure with_call_sites(Failure mismatch, std::span<const PeerStatus> peers) {
  mismatch.sites = call_sites(peers);
  Tally tally;
  for (const auto& [rank, site] : mismatch.sites) tally.add("now at " + site, rank);
  mismatch.message += tally.list();
  return mismatch;
}

Stall explain_stalled_call(std::span<const PeerStatus> peers, std::span<const LinkReport> links,
                           int me, const Signature& call, Seconds waited) {
  std::vector<int> absent;
  for (int rank = 0; rank < std::ssize(peers); ++rank) {
    const PeerStatus& peer = peers[rank];
    if (!peer.answered || !peer.position->has_entered(call.number)) absent.push_back(rank);
  }
  const std::string what =
      name_call(call.number) + ", " + call.describe() + ", has waited " + format_seconds(waited);
  if (std::ranges::none_of(absent, [&](int rank) { return is_busy(peers[rank]); })) {
    if (const auto stall = blame_network(peers, links, what)) return *stall;
  }
  if (!absent.empty()) return explain(peers, me, absent, what);
  Tally all;
  for (const PeerStatus& peer : peers) {
    all.add(describe_position(peer, peers[me]), peer.world_rank);
  }
  return {{Failure::Cause::Timeout, all.ranks(),
           what + " although every rank entered it:" + all.list(), call_sites(peers)},
          false};
}

Stall explain_stalled_transfer(std::span<const PeerStatus> peers, std::span<const LinkReport> links,
                               int me, const StalledTransfer& transfer, Seconds waited) {
  const std::string what = transfer.description + " has waited " + format_seconds(waited);
  // A busy peer may have sent its message long ago, unless it is on this host.
  const auto is_late = [&](int rank) {
    return is_busy(peers[rank]) && peers[rank].host == peers[me].host;
  };
  if (std::ranges::none_of(transfer.peers, is_late)) {
    if (const auto stall = blame_network(peers, links, what)) return *stall;
  }
  return explain(peers, me, transfer.peers, what);
}

Failure explain_silence(std::span<const PeerStatus> silent, const std::string& observer) {
  Tally tally;
  for (const PeerStatus& peer : silent)
    tally.add(describe(peer.condition, peer.host), peer.world_rank);
  const std::string why =
      tally.size() == 1 ? " " + describe(silent[0].condition, silent[0].host) : tally.list();
  return {cause_of_silence(silent, Failure::Cause::Silent), tally.ranks(),
          name_ranks(tally.ranks()) + " fell silent, as seen by " + observer + ":" + why};
}

std::optional<Failure> find_count_mismatch(std::span<const uint64_t* const> counts,
                                           std::span<const int> world_ranks, uint32_t number) {
  const size_t size = counts.size();
  std::vector<std::pair<int, int>> disputes;
  std::string details;
  for (size_t from = 0; from < size; ++from) {
    for (size_t to = 0; to < size; ++to) {
      const uint64_t sent = counts[from][to], expected = counts[to][size + from];
      if (sent == expected) continue;
      disputes.emplace_back(world_ranks[from], world_ranks[to]);
      if (disputes.size() > kMostListed) continue;
      details += "\n  " + name_ranks({world_ranks[from]}) + " sends " + std::to_string(sent) +
                 " elements to " + name_ranks({world_ranks[to]}) + ", which expects " +
                 std::to_string(expected);
    }
  }
  if (disputes.empty()) return std::nullopt;
  return Failure{
      Failure::Cause::Mismatch, parties_to(disputes),
      "ranks disagree on the counts of " + name_call(number) + ", all_to_all:" + details};
}

}  // namespace mixcomm
