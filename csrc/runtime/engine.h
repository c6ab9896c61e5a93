#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/backend.h"
#include "runtime/queue.h"

namespace mixcomm {

// Runs one communicator's collectives, on any backend, in the order they were issued.
// An exception inside one fails the group, unless it is a `Failed`: that has either done so
// already, or is a refusal that all ranks have agreed on.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  explicit Engine(std::shared_ptr<Group> group)
      : group_(std::move(group)), queue_(Queue::create(group_)) {}

  const std::shared_ptr<Group>& group() const { return group_; }
  const std::shared_ptr<Queue>& queue() const { return queue_; }

  void adopt(std::shared_ptr<Backend> backend);
  // From now on ranks compare each call before a library sees it.
  void check_library_calls() { checking_ = true; }
  // Throws if no collective can be issued.
  void refuse_if_unusable();

  void run(Call& call, Backend& backend);
  std::shared_ptr<Request> submit(Call call, Backend& backend);

  // The same for a collective that `body` carries out. It may use `perform`, once.
  void run(Call call, const std::function<void()>& body, Queue::Kind kind);
  std::shared_ptr<Request> submit(Call call, std::function<void()> body);
  void perform(Call& call, Backend& backend);
  // For a body that only launches its call: whoever sees that end must end the entry.
  std::optional<CallRecorder::Entry> take_entry() { return std::exchange(entry_, {}); }

  // Uses up a place in the order, so that the peers' call is not paired with our next. If even
  // that is impossible, it fails the group.
  void reject(Op op);
  // How often this thread has done so.
  static uint64_t rejections_here() { return rejections_; }

  // Whether `close` would have nothing to wait for.
  bool is_idle();
  // Finishes what was issued, and leaves. Throws a failure that the program has not seen.
  // A thread that is within one of the queue's calls must leave this to another.
  // `before_leaving` runs when the peers know of the closing, and can still be reached.
  void close(const std::function<void()>& before_leaving = nullptr);

 private:
  template <class Body>
  void as_collective(Call& call, const Body& body);
  void execute(Call& call, Backend& backend);
  void move_data(const Call& call, Backend& backend);
  void reduce_fused(const Call& call, Backend& backend);
  void finish_calls();
  std::vector<std::shared_ptr<Backend>> backends();

  const std::shared_ptr<Group> group_;
  const std::shared_ptr<Queue> queue_;
  std::mutex backends_mutex_;
  std::vector<std::shared_ptr<Backend>> backends_;
  std::vector<std::byte> bucket_;
  std::optional<CallRecorder::Entry> entry_;  // of the collective in progress
  static inline thread_local uint64_t rejections_ = 0;
  bool checking_ = false;
};

}  // namespace mixcomm
