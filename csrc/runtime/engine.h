#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "control/group.h"
#include "core/backend.h"
#include "runtime/queue.h"
#include "runtime/request.h"

namespace mixcomm {

// Runs one communicator's collectives, on any backend, in the order they were issued.
// An exception inside one fails the group, unless it is a `Failed`: that has either done so
// already, or is a refusal that all ranks have agreed on.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  explicit Engine(std::shared_ptr<Group> group) : group_(std::move(group)) {}

  void adopt(std::shared_ptr<Backend> backend);

  void run(Call& call, Backend& backend);
  std::shared_ptr<Work> submit(Call call, Backend& backend);

  // The same for a collective that `body` carries out. It may use `perform`, once.
  void run(Call call, const std::function<void()>& body);
  std::shared_ptr<Work> submit(Call call, std::function<void()> body);
  void perform(Call& call, Backend& backend);
  // For a body that only launches its call: whoever sees that end must end the entry.
  std::optional<CallRecorder::Entry> take_entry() { return std::exchange(entry_, {}); }

  // From now on ranks compare each call before a library sees it.
  void check_library_calls() { checking_ = true; }

  // Runs `callback` after all that has been issued. It is no collective, so the peers need not do
  // the same; the collectives that it makes run at once.
  std::shared_ptr<Work> submit_callback(std::function<void()> callback);

  // Leaves the calls issued from now on to a thread that waits for them, for up to `delay`.
  void set_delay(Seconds delay) { queue_.set_delay(delay); }

  // Uses up a place in the order, so that the peers' call is not paired with our next.
  void reject(Op op);

  // Whether `close` would have nothing to wait for.
  bool is_idle();
  // Finishes what was issued, and leaves. Throws a failure that the program has not seen.
  void close();

  bool is_running_here() const { return queue_.is_running_here(); }
  const std::shared_ptr<Group>& group() const { return group_; }

 private:
  class TaskWork;

  template <class Body>
  void in_turn(const Body& body);
  template <class Body>
  void as_collective(Call& call, const Body& body);
  void execute(Call& call, Backend& backend);
  void move_data(const Call& call, Backend& backend);
  void reduce_fused(const Call& call, Backend& backend);
  std::shared_ptr<TaskWork> enqueue(std::function<void()> body, bool is_callback = false);
  std::vector<std::shared_ptr<Backend>> backends();

  const std::shared_ptr<Group> group_;
  std::mutex backends_mutex_;
  std::vector<std::shared_ptr<Backend>> backends_;
  std::vector<std::byte> bucket_;
  std::optional<CallRecorder::Entry> entry_;  // of the collective in progress
  bool checking_ = false;
  Queue queue_;
};

}  // namespace mixcomm
