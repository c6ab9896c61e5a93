#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <vector>

namespace mixcomm {

// Why a communicator stopped working. Becomes a CommError in Python.
struct Failure {
  enum class Kind : uint8_t { Other, Mismatch, PeerLost, Timeout };
  static constexpr const char* kErrorClasses[] = {"CommError", "MismatchError", "PeerLostError",
                                                  "CommTimeoutError"};

  Kind kind = Kind::Other;
  std::vector<int> ranks;  // the world ranks to blame
  std::string message;

  const char* error_class() const {
    return kErrorClasses[static_cast<size_t>(kind) % std::size(kErrorClasses)];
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
