#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace mixcomm {

// A line of the user's program, and what made a call there on its behalf, if anything did.
struct CallSite {
  std::string file;
  int line = 0;
  std::string wrapper;
  auto operator<=>(const CallSite&) const = default;
};

// Numbers a process's call sites from 1, so that a record can name one in two bytes. Thread-safe.
class CallSites {
 public:
  // It is 0, for an unknown site, once the numbers have run out.
  uint16_t number_of(const CallSite& site) {
    std::lock_guard lock(mutex_);
    if (const auto found = numbers_.find(site); found != numbers_.end()) return found->second;
    if (sites_.size() > UINT16_MAX) return 0;
    sites_.push_back(site);
    return numbers_[site] = sites_.size() - 1;
  }

  CallSite at(uint16_t number) const {
    std::lock_guard lock(mutex_);
    return sites_.at(number);
  }

 private:
  mutable std::mutex mutex_;
  std::vector<CallSite> sites_{1};
  std::map<CallSite, uint16_t> numbers_;
};

}  // namespace mixcomm
