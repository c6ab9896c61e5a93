#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "control/mesh.h"

namespace mixcomm {

class Group;

// Short messages and a key-value store among a group's ranks, for set-up. They need no backend.
class Messenger {
 public:
  struct Message {
    std::string bytes;
    Descriptor attachment;
  };

  explicit Messenger(Group& group);

  // Messages belong to the collective in progress, and arrive in the order sent.
  void send(int to, Message message);
  Message receive(int from);
  // Entries go to all ranks, or only `to` one, at any time. Libraries meet through them.
  void set(const std::string& key, const std::string& value, std::optional<int> to = std::nullopt);
  std::optional<std::string> get(const std::string& key, bool wait);

  void on_frame(int from, Frame frame);

 private:
  Group& group_;
  std::mutex mutex_;
  std::map<int, std::deque<Frame>> inboxes_;
  std::map<std::string, std::string> entries_;
};

}  // namespace mixcomm
