#include "control/failure_state.h"

#include "control/wire.h"
#include "tracing/json.h"

namespace mixcomm {
namespace {

// One for all groups, so that linked ones cannot fail for different causes.
struct Guard {
  std::mutex mutex;
};
std::mutex& failure_mutex() { return per_process<Guard>().mutex; }

std::string encode(const Failure& failure) {
  std::string bytes = to_wire(failure.cause) + to_wire<uint8_t>(failure.is_timeout) +
                      to_wire(static_cast<uint32_t>(failure.ranks.size()));
  for (int rank : failure.ranks) bytes += to_wire(rank);
  bytes += to_wire(static_cast<uint32_t>(failure.sites.size()));
  for (const auto& [rank, site] : failure.sites) bytes += to_wire(rank) + site + '\0';
  return bytes + failure.message;
}

Failure decode(std::string_view bytes) {
  Failure failure;
  failure.cause = take<Failure::Cause>(bytes).value_or(Failure::Cause::Other);
  failure.is_timeout = take<uint8_t>(bytes).value_or(0);
  for (uint32_t left = take<uint32_t>(bytes).value_or(0); left > 0; --left) {
    const std::optional<int> rank = take<int>(bytes);
    if (!rank) break;
    failure.ranks.push_back(*rank);
  }
  for (uint32_t left = take<uint32_t>(bytes).value_or(0); left > 0; --left) {
    const std::optional<int> rank = take<int>(bytes);
    const size_t end = bytes.find('\0');
    if (!rank || end == bytes.npos) break;
    failure.sites[*rank] = bytes.substr(0, end);
    bytes.remove_prefix(end + 1);
  }
  failure.message = bytes;
  return failure;
}

// For the trace, which names the ranks of a mismatch only if they are a minority.
std::string to_json(const Failure& failure, size_t group_size) {
  std::string ranks, sites;
  if (failure.cause != Failure::Cause::Mismatch || 2 * failure.ranks.size() < group_size) {
    for (int rank : failure.ranks) ranks += (ranks.empty() ? "" : ", ") + std::to_string(rank);
  }
  for (const auto& [rank, site] : failure.sites) {
    sites +=
        (sites.empty() ? "" : ", ") + json_string(std::to_string(rank)) + ": " + json_string(site);
  }
  return R"({"cause": )" + json_string(name_in(Failure::kCauseNames, failure.cause)) +
         R"(, "ranks": [)" + ranks + R"(], "sites": {)" + sites + R"(}, "error": )" +
         json_string(failure.error_class() + (": " + failure.message)) + "}";
}

}  // namespace

void FailureState::raise() {
  mark_affected();
  throw *error_;
}

void FailureState::on_frame(std::string_view payload) {
  const Failure failure = decode(payload);
  // The sender's own word may not reach every rank.
  set(failure, failure.cause == Failure::Cause::Network);
}

void FailureState::tell_peers() {
  if (failed()) channel_.send_to_peers(Frame::Type::Failure, encode(cause()));
}

void FailureState::close() {
  const int me = channel_.world_ranks()[channel_.rank()];
  std::lock_guard lock(failure_mutex());
  if (const auto linked = std::move(linked_)) std::erase(*linked, this);
  adopt(Failed({Failure::Cause::Other, {me}, "the communicator is closed"}), false);
}

void FailureState::link_to(FailureState& other) {
  std::lock_guard lock(failure_mutex());
  if (other.failed()) return adopt(*other.error_, true);
  if (!other.linked_) other.linked_ = std::make_shared<std::vector<FailureState*>>(1, &other);
  linked_ = other.linked_;
  linked_->push_back(this);
  if (!failed()) return;
  for (FailureState* state : *linked_) state->adopt(*error_, true);
}

void FailureState::add_bell(Doorbell& bell) {
  std::lock_guard lock(failure_mutex());
  bells_.push_back(&bell);
}

void FailureState::remove_bell(Doorbell& bell) {
  std::lock_guard lock(failure_mutex());
  std::erase(bells_, &bell);
}

std::optional<Failed> FailureState::unseen() const {
  if (!failed() || error_->seen()) return std::nullopt;
  // A rank that only sent cannot tell whether a mismatch concerned its message.
  return affected_ || cause().cause == Failure::Cause::Mismatch ? error_ : std::nullopt;
}

void FailureState::set(Failure failure, bool tell) {
  std::lock_guard lock(failure_mutex());
  if (failed()) return;
  const Failed error(std::move(failure));
  // The others first: the program may close them as soon as it sees this one fail.
  for (FailureState* state : linked_ ? *linked_ : std::vector<FailureState*>()) {
    if (state != this) state->adopt(error, true);
  }
  adopt(error, tell);
}

void FailureState::adopt(const Failed& error, bool tell) {
  if (failed()) return;
  error_ = error;
  if (recorder_.is_tracing()) recorder_.note("failure", to_json(cause(), channel_.size()));
  // The peers are told first, so that they hear the cause before they see this rank go.
  if (tell) channel_.send_to_peers(Frame::Type::Failure, encode(cause()));
  failed_.store(true, std::memory_order_release);
  notify();
  for (Doorbell* bell : bells_) bell->ring();
}

}  // namespace mixcomm
