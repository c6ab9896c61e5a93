#pragma once

#include <set>
#include <vector>

#include "control/mesh.h"

namespace mixcomm {

// Learns of a death on this host before the dead rank's sockets close. The last thread of a process
// frees all its memory first, which takes 25 ms with torch imported, and longer with more.
//
// So each process has a thread with a descriptor table of its own, which holds only the write end
// of a pipe. Either that table or the one with the sockets is not the last thread's, and closes at
// once. A rank watches the pipe of the next one on its host, and tells the rest if it hangs up.
class ExitWatch final : public ControlMesh::Listener {
 public:
  static constexpr uint64_t kGroup = UINT64_MAX - 3;

  explicit ExitWatch(ControlMesh& mesh) : mesh_(mesh) {}

  // Does nothing unless the mesh's links have changed. The first call starts the process's thread.
  void choose_peer();
  pollfd watched() const { return {pipe_.get(), 0, 0}; }
  void on_poll(short events);

  // Before the mesh closes its links in good order.
  void announce_leaving();
  // Does nothing for a peer on another host, one that has left, or one that is already noted.
  void note_end(int peer);
  // Launchers blame the rank that exits first, so this one must outlive those that have died.
  void await_deaths();

 private:
  struct Dying {
    // Whether the process has gone within `limit`, or has had its time.
    bool is_over(Seconds limit) const;
    Descriptor pidfd;
    Deadline deadline;
  };

  void on_frame(int peer, Frame frame) override;
  void on_disconnect(int, LinkEnd) override { choose_peer(); }
  void on_tick(Seconds) override;

  ControlMesh& mesh_;
  int peer_ = -1;
  Descriptor pipe_;
  bool is_leaving_ = false;      // then live peers hang up too
  std::set<int> settled_peers_;  // those that have left, or whose end has been noted
  std::vector<Dying> dying_;
};

}  // namespace mixcomm
