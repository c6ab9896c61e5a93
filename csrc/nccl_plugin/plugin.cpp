#include "nccl_plugin/plugin.h"

#include <sched.h>
#include <sys/resource.h>

#include "nccl_plugin/log.h"
#include "nccl_plugin/receiver.h"
#include "nccl_plugin/sender.h"
#include "nccl_plugin/settings.h"

namespace mixcomm::nccl {
namespace {

// A core moves 10 Gbit/s or more through TCP, so these and NCCL's own thread can fill 100 Gbit/s.
constexpr int kMostThreads = 8;

int thread_count(int streams) {
  cpu_set_t cores;
  const bool known = sched_getaffinity(0, sizeof cores, &cores) == 0;
  return std::min({streams - 1, known ? CPU_COUNT(&cores) : kMostThreads, kMostThreads});
}

Plugin::Device device_at(const std::string& interface) {
  return {interface, pci_path(interface), megabits_per_second(interface)};
}

// NCCL opens a connection for each peer, channel and direction, and each has all the streams.
void raise_limit_on_open_files() {
  if (rlimit limit; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
  }
}

std::string counted(int count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

std::string describe_bytes(uint64_t sent, uint64_t received) {
  return "sent " + std::to_string(sent) + " bytes and received " + std::to_string(received);
}

}  // namespace

Plugin::Plugin()
    : streams_(stream_count()),
      threads_(thread_count(streams_)),
      silence_seconds_(silence_seconds()),
      interfaces_(Interfaces::from_environment()),
      device_(device_at(interfaces_.addresses[0].interface)),
      traffic_(streams_) {
  raise_limit_on_open_files();
  std::string addresses;
  for (const auto& [interface, subnet] : interfaces_.addresses) {
    addresses += (addresses.empty() ? "" : ", ") + interface + " (" + subnet.ip.text() + ")";
  }
  log(LogLevel::Info, "loaded, with " + counted(streams_, "TCP stream") + " a connection and " +
                          counted(threads_, "worker thread") + ", on " + addresses);
}

Listener* Plugin::listen(Context context) {
  auto listener = std::make_unique<Listener>(interfaces_, streams_, silence_seconds_);
  Listener* key = listener.get();
  listeners_[key] = {context, std::move(listener)};
  return key;
}

Connection* Plugin::connect(Context context, const Handle& handle) {
  // It is out of the map during the poll, so that an error closes its sockets.
  auto entry = connectors_.extract(handle.token);
  auto connector = entry ? std::move(entry.mapped().object)
                         : std::make_unique<Connector>(interfaces_, streams_, handle);
  if (auto streams = connector->poll()) return open<Sender>(context, std::move(*streams));
  connectors_[handle.token] = {context, std::move(connector)};
  return nullptr;
}

Connection* Plugin::accept(Listener* listener) {
  const Context context = listeners_.at(listener).context;
  auto streams = listener->poll();
  return streams ? open<Receiver>(context, std::move(*streams)) : nullptr;
}

template <class End>
Connection* Plugin::open(Context context, Streams streams) {
  if (!workers_) workers_.emplace(threads_);
  auto connection = std::make_unique<End>(std::move(streams), *workers_, traffic_);
  Connection* key = connection.get();
  connections_[key] = {context, std::move(connection)};
  return key;
}

void Plugin::close(Connection* connection) {
  connections_.erase(connection);
  if (!connections_.empty()) return;
  workers_.reset();
  // Before version 11 nothing else marks the end of a job, whose process may skip exit handlers.
  report();
}

void Plugin::close_all(Context context) {
  const auto is_its = [&](const auto& entry) { return entry.second.context == context; };
  std::erase_if(listeners_, is_its);
  std::erase_if(connectors_, is_its);
  std::erase_if(connections_, is_its);
  if (connections_.empty()) workers_.reset();
}

void Plugin::report() {
  uint64_t sent = 0, received = 0;
  for (const Traffic& stream : traffic_) {
    sent += stream.sent;
    received += stream.received;
  }
  if (std::exchange(reported_bytes_, sent + received) == sent + received) return;
  if (sent + received == 0) {
    return log(LogLevel::Info,
               "no traffic crossed a network, so the plugin changed nothing: "
               "within a host NCCL uses NVLink, PCIe or shared memory");
  }
  // A line for each, since NCCL cuts long ones short.
  log(LogLevel::Info, "in all, " + describe_bytes(sent, received));
  for (int index = 0; const Traffic& stream : traffic_) {
    log(LogLevel::Info,
        "stream " + std::to_string(index++) + " " + describe_bytes(stream.sent, stream.received));
  }
}

}  // namespace mixcomm::nccl
