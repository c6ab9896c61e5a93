#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

namespace mixcomm {

inline constexpr std::string_view kCodecNames[] = {"", "1bit", "int4", "int8", "bf16", "fp16"};

// How a call came to be made. Only the thread that issues it knows, so that thread holds it for
// the recorder, and a queue hands it on to the thread that runs the call.
struct Origin {
  class Scope;

  uint16_t site = 0;      // see CallSites
  uint8_t codec = 0;      // in kCodecNames
  bool is_async = false;  // whether the program goes on meanwhile
  float compression = 0;  // the plain bytes for each byte of a compressed call

  static Origin& here() {
    thread_local Origin origin;
    return origin;
  }
};

// While one lives, this thread's calls have `origin`.
class Origin::Scope {
 public:
  explicit Scope(Origin origin) : outer_(std::exchange(here(), origin)) {}
  Scope(const Scope&) = delete;
  ~Scope() { here() = outer_; }

 private:
  const Origin outer_;
};

}  // namespace mixcomm
