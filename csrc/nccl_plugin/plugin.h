#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "nccl_plugin/connection.h"

namespace mixcomm::nccl {

// All that the plugin holds in a process. One thread at a time may call it.
class Plugin {
 public:
  // Which communicator a thing belongs to. NCCL's older interfaces do not say, and have null.
  using Context = const void*;
  // NCCL sees one device: the preferred interface.
  struct Device {
    std::string name;
    std::optional<std::string> pci_path;
    int megabits_per_second;
  };

  // Reads the settings, and logs them.
  Plugin();

  const Device& device() const { return device_; }

  Listener* listen(Context context);
  // These two return null until the connection has been made.
  Connection* connect(Context context, const Handle& handle);
  Connection* accept(Listener* listener);
  void close(Listener* listener) { listeners_.erase(listener); }
  void close(Connection* connection);
  // Closes what NCCL has left open, as it does when it aborts while connecting.
  void close_all(Context context);

  // Logs the bytes on each stream so far, unless it has logged just those before.
  void report();

 private:
  template <class T>
  struct Owned {
    Context context;
    std::unique_ptr<T> object;
  };

  template <class End>
  Connection* open(Context context, Streams streams);

  const int streams_, threads_, silence_seconds_;
  const Interfaces interfaces_;
  const Device device_;
  std::vector<Traffic> traffic_;
  std::optional<uint64_t> reported_bytes_;

  std::optional<Workers> workers_;  // while there are connections
  std::map<Listener*, Owned<Listener>> listeners_;
  std::map<Token, Owned<Connector>> connectors_;
  std::map<Connection*, Owned<Connection>> connections_;
};

}  // namespace mixcomm::nccl
