#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace mixcomm {

// Why a communicator stopped working. Becomes a CommError in Python.
struct Failure {
  enum class Cause : uint8_t {
    Other,
    Aborted,
    Library,
    Mismatch,
    Timeout,
    Died,
    Exited,
    Silent,
    Network,
    Starved
  };
  static constexpr std::string_view kCauseNames[] = {"other",   "aborted", "library", "mismatch",
                                                     "timeout", "died",    "exited",  "silent",
                                                     "network", "starved"};

  Cause cause = Cause::Other;
  std::vector<int> ranks;  // the world ranks to blame
  std::string message;
  std::map<int, std::string> sites = {};  // "file:line" by world rank, where that is known
  bool is_timeout = false;                // which may have a cause more exact than `Timeout`

  bool is_peer_lost() const { return cause >= Cause::Died && !is_timeout; }
  const char* error_class() const {
    if (cause == Cause::Mismatch) return "MismatchError";
    if (cause == Cause::Timeout || is_timeout) return "CommTimeoutError";
    return is_peer_lost() ? "PeerLostError" : "CommError";
  }
};

class Failed : public std::exception {
 public:
  explicit Failed(Failure failure) : state_(std::make_shared<State>(std::move(failure))) {}

  const Failure& failure() const { return state_->failure; }
  const char* what() const noexcept override { return failure().message.c_str(); }

  // Copies share this flag, so that `close` does not raise what the program has already seen.
  void mark_seen() const { state_->seen = true; }
  bool seen() const { return state_->seen; }

 private:
  struct State {
    explicit State(Failure cause) : failure(std::move(cause)) {}
    Failure failure;
    std::atomic<bool> seen = false;
  };
  std::shared_ptr<State> state_;
};

// "rank 3" or "ranks 0, 2".
inline std::string name_ranks(const std::vector<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < ranks.size(); ++i) text += (i ? ", " : "") + std::to_string(ranks[i]);
  return text;
}

}  // namespace mixcomm
