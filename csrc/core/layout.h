#pragma once

#include <algorithm>
#include <map>
#include <vector>

namespace mixcomm {

// Which ranks of a group share a host. Hosts are numbered in order of their first ranks.
class Layout {
 public:
  // `hosts` has a label for each rank.
  explicit Layout(const std::vector<int>& hosts) {
    std::map<int, int> numbers;
    for (int label : hosts) {
      const int host = numbers.emplace(label, numbers.size()).first->second;
      if (host == std::ssize(members_)) members_.emplace_back();
      local_ranks_.push_back(members_[host].size());
      members_[host].push_back(hosts_.size());
      hosts_.push_back(host);
    }
    const auto [fewest, most] = std::ranges::minmax_element(members_, {}, &std::vector<int>::size);
    fewest_ = fewest->size();
    most_ = most->size();
  }

  int ranks() const { return hosts_.size(); }
  int hosts() const { return members_.size(); }
  int host_of(int rank) const { return hosts_[rank]; }
  int local_rank(int rank) const { return local_ranks_[rank]; }
  const std::vector<int>& members(int host) const { return members_[host]; }
  // The ranks on `rank`'s host, itself among them.
  const std::vector<int>& neighbours(int rank) const { return members_[hosts_[rank]]; }
  int fewest_on_a_host() const { return fewest_; }
  int most_on_a_host() const { return most_; }

 private:
  std::vector<int> hosts_, local_ranks_;
  std::vector<std::vector<int>> members_;
  int fewest_, most_;
};

}  // namespace mixcomm
