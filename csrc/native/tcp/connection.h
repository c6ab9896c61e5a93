#pragma once

#include <mutex>
#include <span>
#include <unordered_map>
#include <vector>

#include "native/tcp/connector.h"
#include "native/tcp/reassembly.h"

namespace mixcomm {

// The TCP streams to one peer, on which each communicator has a *channel*.
//
// No channel may wait for another's thread, which may be elsewhere for good. So whoever needs a
// stream writes the chunks that are queued ahead of its own, and reads those that have come ahead.
// Such a chunk goes to its place if its receive has begun, and is set aside if not.
class TcpConnection {
 public:
  // What the connection knows of a channel.
  struct Member {
    Reassembly incoming;
    Wakeup* const wakeup;
    bool is_sending = false, expects_head = false;
  };

  // Holds the lock for one operation. If that moves bytes, the other busy members are woken.
  class Lock {
   public:
    Lock(TcpConnection& connection, const Member* holder);
    ~Lock();

   private:
    const std::lock_guard<std::mutex> lock_;
    TcpConnection& connection_;
    const Member* const holder_;
    const uint64_t moved_before_;
  };

  // One end `connects` the streams, and the other answers.
  TcpConnection(TcpConnector& connector, int peer, TcpConnector::Purpose purpose, bool connects);

  const TcpConnector::Address& address() const { return connector_.address(peer_); }
  bool is_open() const { return is_open_; }
  // But for their atomic flags, they need the Lock.
  std::span<TcpStream> streams() { return streams_; }

  // These need the Lock.
  void join(uint64_t channel, Member& member);
  // What comes for the channel from now on is dropped.
  void leave(uint64_t channel) { members_.erase(channel); }
  void set_busy(Member& member, bool is_busy);
  // For a sender that begins a message, perhaps behind another's.
  void note_contention(const Member& sender);
  bool is_contended() const { return Clock::now() < contended_until_; }
  // Goes on connecting the stream. Returns whether it can be used.
  bool open(TcpStream& stream);
  // Reads for as long as `reader` needs it, but no more than is at hand.
  void read(TcpStream& stream, const Reassembly* reader);
  // What has been written so far must reach the peer, even if this process ends.
  void owe_delivery();
  // The peer may have sent what nobody will read.
  void expect_unread() { may_have_unread_ = true; }

  // Does what may not wait for the program's next call. Returns whether bytes moved.
  bool tend();
  // Waits until what is owed has been delivered, and closes the streams.
  void close(const Deadline& deadline);

 private:
  Member* member(uint64_t channel) const;
  uint64_t moved() const;
  void read_ahead();

  TcpConnector& connector_;
  const int peer_;
  const TcpConnector::Purpose purpose_;
  const bool connects_;
  std::atomic<bool> is_open_ = false;

  std::mutex mutex_;
  std::vector<TcpStream> streams_;
  std::unordered_map<uint64_t, Member*> members_;
  bool was_shared_ = false;    // a channel's chunks may outlive it
  std::vector<Member*> busy_;  // those that wait for anything on the streams
  Clock::time_point contended_until_;
  std::vector<uint64_t> owed_;  // by stream
  bool may_have_unread_;
  uint64_t read_when_tended_ = 0;
};

}  // namespace mixcomm
