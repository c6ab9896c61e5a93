// Starting our own backends, and looking into them.
#include "native/native.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "python/python.h"
#include "runtime/engine.h"

namespace mixcomm {
namespace {

using namespace nb::literals;

// Each is an IP address, ours on the way to it, a port and a token.
using Addresses = std::vector<std::tuple<std::string, std::string, int, nb::bytes>>;

std::shared_ptr<Transport> create_transport(Group& group, const std::vector<int>& hosts,
                                            std::optional<int> memory_fd,
                                            const std::vector<int>& listeners,
                                            const Addresses& addresses, int streams) {
  std::unique_ptr<TcpConnector> connector;
  if (!listeners.empty()) {
    std::vector<TcpConnector::Address> peers;
    for (const auto& [ip, source_ip, port, token] : addresses) {
      peers.push_back({ip, source_ip, port});
      Token& copy = peers.back().token;
      if (token.size() != copy.size()) throw nb::value_error("a token has the wrong length");
      std::memcpy(copy.data(), token.data(), copy.size());
    }
    connector = std::make_unique<TcpConnector>(group.rank(), listeners, peers, streams);
  }
  const Layout layout(hosts);
  const size_t bytes = Transport::bytes_for(layout.neighbours(group.rank()).size());
  if (memory_fd) require_size(*memory_fd, bytes);
  auto transport =
      make_fork_safe<Transport>(group.channel().id(), group.world_ranks(), group.rank(), layout,
                                std::make_shared<Mapping>(memory_fd, bytes), std::move(connector));
  transport->start_tending();
  return transport;
}

std::shared_ptr<Native> start(Engine& engine, std::string_view name, const std::vector<int>& hosts,
                              std::optional<int> memory_fd, bool oversubscribed,
                              Transport& transport) {
  auto native = make_fork_safe<Native>(backend_named(name), engine.group(), Layout(hosts),
                                       memory_fd, oversubscribed, transport.shared_from_this());
  engine.adopt(native);
  return native;
}

std::vector<std::tuple<uint64_t, uint64_t, uint64_t>> traffic(Native& native) {
  std::vector<std::tuple<uint64_t, uint64_t, uint64_t>> streams;
  if (!native.endpoint()) return streams;
  for (const Traffic& stream : native.endpoint()->traffic()) {
    streams.emplace_back(stream.sockets, stream.sent, stream.received);
  }
  return streams;
}

nb::ndarray<nb::numpy, uint8_t> allocate(HostHeaps& heaps, size_t bytes) {
  using Memory = std::shared_ptr<std::byte>;
  auto* memory = new Memory(heaps.allocate(bytes));
  const nb::capsule owner(memory, [](void* kept) noexcept { delete static_cast<Memory*>(kept); });
  return {memory->get(), {bytes}, owner};
}

// Goes through a schedule, and only counts.
struct TrafficCounter final : Steps {
  void exchange(std::span<const Send> sends, std::span<const Receive> receives) override {
    ++steps;
    for (const Send& send : sends) sent[send.peer] += send.bytes;
    for (const Receive& receive : receives) received[receive.peer] += receive.bytes;
  }
  void receive_later(int peer) override { received.try_emplace(peer); }
  void within_host(const Stage&) override { ++steps_within_host; }
  void copy(std::byte*, const std::byte*, size_t) override {}
  void clear(std::byte*, size_t) override {}
  void combine(Reducer, std::byte*, const std::byte*, const std::byte*, size_t) override {}
  std::byte* scratch(size_t bytes) override {
    if (bytes > scratch_bytes) memory.reset(new std::byte[scratch_bytes = bytes]);
    return memory.get();
  }

  int steps = 0, steps_within_host = 0;
  size_t scratch_bytes = 0;
  std::map<int, size_t> sent, received;
  std::unique_ptr<std::byte[]> memory;
};

nb::list count_traffic(const std::vector<int>& hosts, std::string_view op, size_t bytes, int root) {
  const Layout layout(hosts);
  const std::unique_ptr<std::byte[]> tensor(new std::byte[bytes]);
  const Parts parts({}, Signature{.count = bytes, .dtype = DType(Scalar::UInt8)}, layout.ranks());
  const Stage call{parse<Op>(kOpNames, op),
                   root,
                   true,
                   tensor.get(),
                   tensor.get(),
                   bytes,
                   nullptr,
                   parts,
                   parts};
  nb::list ranks;
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    TrafficCounter traffic;
    Schedule(layout, rank, traffic).run(call);
    ranks.append(nb::make_tuple(traffic.steps, traffic.steps_within_host, traffic.scratch_bytes,
                                traffic.sent, traffic.received));
  }
  return ranks;
}

}  // namespace

void bind_native(nb::module_& module) {
  nb::class_<Transport>(module, "Transport")
      .def_static("bytes_for", Transport::bytes_for)
      .def_static("create", create_transport, "group"_a, "hosts"_a, "memory_fd"_a.none(),
                  "listeners"_a, "addresses"_a, "streams"_a)
      .def_prop_ro("id", &Transport::id)
      .def("acquire", [](Transport& transport) { return transport.use().release() != nullptr; })
      .def("release", &Transport::release);
  nb::class_<Native, Backend>(module, "Native")
      .def_static("bytes_for", Native::bytes_for)
      .def_static("start", start, "engine"_a, "name"_a, "hosts"_a, "memory_fd"_a.none(),
                  "oversubscribed"_a, "transport"_a)
      .def("traffic", traffic)
      .def_prop_ro("heaps", &Native::heaps);
  nb::class_<HostHeaps>(module, "HostHeaps")
      .def_prop_ro("is_in_use", &HostHeaps::is_in_use)
      .def("open",
           [](HostHeaps& heaps, const std::vector<int>& fds) {
             std::vector<Descriptor> files;
             for (const int fd : fds) files.push_back(Descriptor::duplicate(fd));
             heaps.open(std::move(files));
           })
      .def("allocate", allocate)
      .def("map_peers", &HostHeaps::map_peers);
  module.def("count_traffic", count_traffic);
}

}  // namespace mixcomm
