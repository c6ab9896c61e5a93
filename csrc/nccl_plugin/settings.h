// The plugin's settings. They come from the environment, and mean what they do in settings.py.
#pragma once

#include <optional>
#include <string>

namespace mixcomm::nccl {

// An environment variable that is set and not empty.
struct Variable {
  static std::optional<Variable> find(const char* name);
  [[noreturn]] void refuse(const std::string& reason) const;

  std::string name, value;
};

std::string trimmed(const std::string& text);
std::optional<int> whole_number(const std::string& text);

int stream_count();
// How long a peer's host may answer nothing before it counts as lost.
int silence_seconds();

}  // namespace mixcomm::nccl
