#include "core/fork.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <set>
#include <system_error>

namespace mixcomm {
namespace {

unsigned generation = 0;
std::mutex open_mutex;
// Never destroyed: a thread may close a descriptor while the process exits. It is not on the heap,
// where it would leak each time that NCCL unloads the plugin.
alignas(std::set<int>) std::byte open_storage[sizeof(std::set<int>)];
auto& open_descriptors = *new (open_storage) std::set<int>;

void in_child() {
  ++generation;
  for (int fd : open_descriptors) close(fd);
  open_descriptors.clear();
  open_mutex.unlock();
}

[[maybe_unused]] const int registered =
    pthread_atfork([] { open_mutex.lock(); }, [] { open_mutex.unlock(); }, in_child);

}  // namespace

unsigned fork_generation() { return generation; }

Descriptor::Descriptor(int fd) : fd_(fd) {
  std::lock_guard lock(open_mutex);
  if (fd >= 0) open_descriptors.insert(fd);
}

Descriptor::~Descriptor() {
  if (*this) close(release());
}

Descriptor Descriptor::duplicate(int fd) {
  Descriptor copy(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (!copy) throw_errno("duplicating a file descriptor");
  return copy;
}

int Descriptor::release() {
  std::lock_guard lock(open_mutex);
  open_descriptors.erase(fd_);
  return std::exchange(fd_, -1);
}

void throw_errno(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace mixcomm
