// MPI's two queues of things that are not matched yet. They are indexed by source and tag, so
// that the order in which tags are taken costs nothing.
#pragma once

#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "native/shm/ring_buffer.h"
#include "runtime/transfer.h"

namespace mixcomm {

inline uint64_t match_key(int peer, int tag) {
  return uint64_t{static_cast<uint32_t>(peer)} << 32 | static_cast<uint32_t>(tag);
}

// Receives that wait for their message.
class PostedReceives {
 public:
  explicit PostedReceives(int ranks) : counts_(ranks + 1) {}

  void add(Transfer& receive) {
    // Entries stay when they are empty, so that a tag that comes again needs no allocation.
    if (by_key_.size() > 2 * total_ + kMostUnused) {
      std::erase_if(by_key_, [](const auto& entry) { return !entry.second.first; });
    }
    Chain& chain = by_key_[match_key(receive.peer, receive.tag)];
    (chain.first ? chain.last->next : chain.first) = &receive;
    chain.last = &receive;
    receive.order = next_order_++;
    ++count(receive.peer);
    ++total_;
  }

  // The oldest that takes this message, or null.
  Transfer* take(int peer, int tag) {
    Chain *exact = find(peer, tag), *any = find(Transfer::kAnyPeer, tag);
    Chain* chain = any && (!exact || any->first->order < exact->first->order) ? any : exact;
    return chain ? pop(*chain) : nullptr;
  }

  std::vector<Transfer*> take_all() {
    std::vector<Transfer*> all;
    for (auto& [key, chain] : by_key_) {
      while (chain.first) all.push_back(pop(chain));
    }
    by_key_.clear();
    return all;
  }

  bool has_any_for(int peer) const { return counts_[peer + 1] + counts_[0] > 0; }

 private:
  static constexpr size_t kMostUnused = 64;

  // Linked by `Transfer::next`.
  struct Chain {
    Transfer *first = nullptr, *last = nullptr;
  };

  size_t& count(int peer) { return counts_[peer - Transfer::kAnyPeer]; }
  Chain* find(int peer, int tag) {
    const auto found = count(peer) > 0 ? by_key_.find(match_key(peer, tag)) : by_key_.end();
    return found != by_key_.end() && found->second.first ? &found->second : nullptr;
  }
  Transfer* pop(Chain& chain) {
    --count(chain.first->peer);
    --total_;
    return std::exchange(chain.first, chain.first->next);
  }

  std::unordered_map<uint64_t, Chain> by_key_;
  std::vector<size_t> counts_;
  size_t total_ = 0;
  uint64_t next_order_ = 0;
};

// A message that came before its receive.
struct Unexpected {
  int peer;
  Envelope envelope;
  std::vector<std::byte> payload;
};

class UnexpectedMessages {
 public:
  void add(Unexpected message) {
    const int peer = message.peer, tag = message.envelope.tag;
    Messages& messages = by_tag_[tag];
    by_key_[match_key(peer, tag)].push_back(messages.insert(messages.end(), std::move(message)));
  }

  bool has_tag(int tag) const { return by_tag_.contains(tag); }

  // The oldest that a receive from `peer`, which may be any, takes.
  std::optional<Unexpected> take(int peer, int tag) {
    const auto tagged = by_tag_.find(tag);
    if (tagged == by_tag_.end()) return std::nullopt;
    Messages& messages = tagged->second;
    const auto keyed =
        by_key_.find(match_key(peer == Transfer::kAnyPeer ? messages.front().peer : peer, tag));
    if (keyed == by_key_.end()) return std::nullopt;
    Unexpected message = std::move(*keyed->second.front());
    messages.erase(keyed->second.front());
    keyed->second.pop_front();
    if (keyed->second.empty()) by_key_.erase(keyed);
    if (messages.empty()) by_tag_.erase(tagged);
    return message;
  }

 private:
  using Messages = std::list<Unexpected>;

  std::unordered_map<int, Messages> by_tag_;
  std::unordered_map<uint64_t, std::list<Messages::iterator>> by_key_;
};

}  // namespace mixcomm
