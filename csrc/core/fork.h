#pragma once

#include <atomic>
#include <memory>
#include <utility>

namespace mixcomm {

// Grows by one in the child of each fork.
unsigned fork_generation();

// A forked child inherits our objects, but not their threads, and their locks in any state.
// Objects made here are therefore never destroyed in a child.
template <class T, class... Args>
std::shared_ptr<T> make_fork_safe(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [born = fork_generation()](T* object) {
            if (born == fork_generation()) delete object;
          }};
}

// The process's one T. It is never destroyed, and a forked child makes its own.
template <class T>
T& per_process() {
  struct Instance {
    const unsigned born = fork_generation();
    T value;
  };
  static std::atomic<Instance*> current = nullptr;
  Instance* found = current.load();
  if (found && found->born == fork_generation()) return found->value;
  auto made = std::make_unique<Instance>();
  return (current.compare_exchange_strong(found, made.get()) ? made.release() : found)->value;
}

// An owned file descriptor that a forked child closes at once. An orphan that held our
// sockets open would hide its parent's death from the peers.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  static Descriptor duplicate(int fd);
  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  int release();

 private:
  int fd_ = -1;
};

[[noreturn]] void throw_errno(const char* what);

}  // namespace mixcomm
