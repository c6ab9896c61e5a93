#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "control/group.h"
#include "core/backend.h"
#include "runtime/sequencer.h"
#include "runtime/work.h"

namespace mixcomm {

// Runs one communicator's collectives, on any backend, in the order they were issued.
// Whatever goes wrong inside one fails the group.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  explicit Engine(std::shared_ptr<Group> group) : group_(std::move(group)) {}

  void adopt(std::shared_ptr<Backend> backend);

  void run(Call& call, Backend& backend);
  std::shared_ptr<Work> submit(Call call, Backend& backend);
  // Runs `body` as a collective of the control channel.
  void run_set_up(Op op, const std::function<void()>& body);
  // Uses up a place in the order, so that the peers' call is not paired with our next.
  void reject(Op op);

  // Whether `close` would have nothing to wait for.
  bool is_idle();
  // Finishes what was issued, and leaves. Throws a failure that the program has not seen.
  void close();

  const std::shared_ptr<Group>& group() const { return group_; }

 private:
  class TaskWork;

  template <class Body>
  void in_turn(const Body& body);
  template <class Body>
  void as_collective(Signature& signature, const Body& body);
  void execute(Call& call, Backend& backend);
  bool wait(Sequencer::Task& task, std::optional<Seconds> limit);

  const std::shared_ptr<Group> group_;
  std::vector<std::shared_ptr<Backend>> backends_;
  Sequencer sequencer_;
};

}  // namespace mixcomm
