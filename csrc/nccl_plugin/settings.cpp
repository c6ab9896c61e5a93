#include "nccl_plugin/settings.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "native/tcp/sockets.h"
#include "nccl_plugin/error.h"

namespace mixcomm::nccl {
namespace {

constexpr int kDefaultStreams = 8;
// The kernel sends keep-alive probes at most once a second. A late peer is not a silent one, so
// there is no reason to wait as long as a call may take.
constexpr double kShortestSilence = 2, kLongestSilence = 60;

template <class Number>
std::optional<Number> parse(const std::string& text) {
  Number number;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (stop != end || error != std::errc()) return std::nullopt;
  return number;
}

// Zero where NCCL would choose for itself.
int nccl_count(const char* name) {
  const auto variable = Variable::find(name);
  return variable ? std::min(whole_number(variable->value).value_or(0), kMostStreams) : 0;
}

}  // namespace

std::optional<Variable> Variable::find(const char* name) {
  const char* value = std::getenv(name);
  if (!value || !*value) return std::nullopt;
  return Variable{name, value};
}

void Variable::refuse(const std::string& reason) const {
  throw Error(Result::InvalidUsage, name + "='" + value + "': " + reason);
}

std::string trimmed(const std::string& text) {
  constexpr const char* kSpaces = " \t\n\r\f\v";
  const size_t begin = text.find_first_not_of(kSpaces);
  return begin == text.npos ? "" : text.substr(begin, text.find_last_not_of(kSpaces) + 1 - begin);
}

std::optional<int> whole_number(const std::string& text) {
  return text.starts_with('-') ? std::nullopt : parse<int>(text);
}

int stream_count() {
  if (const auto variable = Variable::find("MIXCOMM_TCP_STREAMS")) {
    const int count = whole_number(trimmed(variable->value)).value_or(0);
    if (count >= 1 && count <= kMostStreams) return count;
    variable->refuse("expected a whole number from 1 to " + std::to_string(kMostStreams));
  }
  // This is also how `init(tcp_streams=...)` arrives: see nccl_sockets.py.
  const int sockets = nccl_count("NCCL_SOCKET_NTHREADS") * nccl_count("NCCL_NSOCKS_PERTHREAD");
  return sockets ? std::min(sockets, kMostStreams) : kDefaultStreams;
}

int silence_seconds() {
  const auto variable = Variable::find("MIXCOMM_TIMEOUT");
  if (!variable) return kLongestSilence;
  const double seconds = parse<double>(trimmed(variable->value)).value_or(0);
  if (!(seconds > 0)) variable->refuse("expected a positive number of seconds");
  return std::clamp(std::ceil(seconds), kShortestSilence, kLongestSilence);
}

}  // namespace mixcomm::nccl
