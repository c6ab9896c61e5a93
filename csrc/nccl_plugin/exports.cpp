// The functions that NCCL calls, and a table of them for each version of its interface.
#include <cstring>
#include <utility>

#include "nccl_plugin/log.h"
#include "nccl_plugin/plugin.h"

namespace mixcomm::nccl {
namespace {

// What NCCL_NET selects the plugin by.
constexpr const char* kName = "mixcomm";

// None of these has a destructor, since NCCL's threads may still call while the process exits.
std::mutex plugin_mutex;
Plugin* plugin = nullptr;
int users = 0;  // calls of `init` that no `finalize` has matched
uintptr_t last_context = 0;
bool exiting = false;

template <class Body>
Result guarded(const Body& body) noexcept {
  try {
    body();
    return Result::Success;
  } catch (const std::exception& error) {
    log(LogLevel::Warn, error.what());
    const auto* ours = dynamic_cast<const Error*>(&error);
    return ours ? ours->result : Result::SystemError;
  }
}

// For all calls but those on a connection, which take no lock of the whole process.
template <class Body>
Result with_plugin(const Body& body) noexcept {
  return guarded([&] {
    std::lock_guard lock(plugin_mutex);
    if (!plugin) throw Error(Result::InternalError, "called before init, or after finalize");
    body();
  });
}

void require(bool condition, const char* complaint) {
  if (!condition) throw Error(Result::InvalidArgument, complaint);
}

void require_device(int device) { require(device == 0, "there is only device 0"); }

// Call with `plugin_mutex` held.
void shut_down() {
  plugin->report();
  delete std::exchange(plugin, nullptr);
}

// It has neither our threads nor our sockets, and NCCL does not work in it.
bool is_forked_child() { return fork_generation() > 0; }

// At exit this comes first, while NCCL's logger still works. Nothing is torn down then, since other
// threads and exit handlers may still communicate.
struct AtExit {
  ~AtExit() {
    if (is_forked_child()) return;
    std::lock_guard lock(plugin_mutex);
    exiting = true;
    if (plugin) plugin->report();
  }
};

// When NCCL unloads the library, this comes first.
[[gnu::destructor]] void at_unload() {
  if (is_forked_child()) return;
  std::lock_guard lock(plugin_mutex);
  if (plugin && !exiting) shut_down();
}

Result init(void** context, uint64_t, void*, Logger nccls, void*) {
  logger = nccls;
  return guarded([&] {
    std::lock_guard lock(plugin_mutex);
    if (!plugin) plugin = new Plugin;
    static const AtExit at_exit;
    ++users;
    *context = reinterpret_cast<void*>(++last_context);
  });
}

Result finalize(void* context) {
  return with_plugin([&] {
    plugin->close_all(context);
    if (--users == 0) shut_down();
  });
}

Result devices(int* count) {
  return with_plugin([&] { *count = 1; });
}

template <int kVersion>
Result get_properties(int index, Properties<kVersion>* out) {
  return with_plugin([&] {
    require_device(index);
    const Plugin::Device& device = plugin->device();
    *out = {};
    out->name = device.name.c_str();
    out->pci_path = device.pci_path ? device.pci_path->c_str() : nullptr;
    out->memory_types = kHostMemory;
    out->megabits_per_second = device.megabits_per_second;
    out->most_connections = 1 << 16;
    out->most_grouped_receives = 1;
    if constexpr (kVersion >= 10) {
      out->physical_devices = {1, {index}};
      out->most_p2p_bytes = out->most_collective_bytes = kMostBytes;
    }
    if constexpr (kVersion >= 11) out->most_grouped_requests = 1;
    if constexpr (kVersion >= 12) out->rail = out->plane = -1;  // unknown
  });
}

Result listen(void* context, int device, void* handle, void** out) {
  return with_plugin([&] {
    require_device(device);
    Listener* listener = plugin->listen(context);
    std::memcpy(handle, &listener->handle(), sizeof(Handle));
    *out = listener;
  });
}

Result connect(void* context, int device, void* handle, void** sender, void**) {
  *sender = nullptr;
  return with_plugin([&] {
    require_device(device);
    *sender = plugin->connect(context, Handle::read(handle));
  });
}

Result accept(void* listener, void** receiver, void**) {
  *receiver = nullptr;
  return with_plugin([&] { *receiver = plugin->accept(static_cast<Listener*>(listener)); });
}

template <class T>
Result close(void* object) {
  return with_plugin([&] { plugin->close(static_cast<T*>(object)); });
}

// Sockets need no registration, so a region is only a name for its memory.
Result reg_mr(void*, void* data, size_t, int type, void** region) {
  return guarded([&] {
    require(type == kHostMemory, "only host memory can be registered");
    *region = data;
  });
}

Result dereg_mr(void* connection, void* region) {
  return guarded([&] { static_cast<Connection*>(connection)->deregister(region); });
}

// Messages match in order, so tags are not needed while receives come one at a time.
Result isend(void* sender, void* data, size_t bytes, int, void* region, void*, void** request) {
  *request = nullptr;
  return guarded([&] {
    require(bytes <= kMostBytes, "a message has at most 1 GiB");
    *request = static_cast<Connection*>(sender)->post(data, bytes, region);
  });
}

template <class Size>
Result irecv(void* receiver, int count, void** data, Size* bytes, int*, void** regions, void**,
             void** request) {
  *request = nullptr;
  return guarded([&] {
    require(count == 1, "receives cannot be grouped");
    require(std::cmp_greater_equal(*bytes, 0), "a receive has a negative size");
    const size_t room = std::min<size_t>(*bytes, kMostBytes);
    *request = static_cast<Connection*>(receiver)->post(*data, room, *regions);
  });
}

// Host memory is up to date as soon as its receive is done.
Result iflush(void*, int, void**, int*, void**, void** request) {
  *request = nullptr;
  return Result::Success;
}

Result test(void* opaque, int* done, int* bytes) {
  *done = false;
  return guarded([&] {
    auto& request = *static_cast<Connection::Request*>(opaque);
    const std::optional<size_t> moved = request.connection->test(request);
    *done = moved.has_value();
    if (moved && bytes) *bytes = *moved;
  });
}

template <int kVersion>
constexpr Net<kVersion> table() {
  Net<kVersion> net{};
  net.name = kName;
  net.devices = devices;
  net.get_properties = get_properties<kVersion>;
  net.accept = accept;
  net.reg_mr = reg_mr;
  net.dereg_mr = dereg_mr;
  net.iflush = iflush;
  net.test = test;
  net.close_send = net.close_recv = close<Connection>;
  net.close_listen = close<Listener>;
  if constexpr (kVersion >= 10) {
    net.isend = isend;
    net.irecv = irecv<size_t>;
  } else {
    net.isend = [](void* sender, void* data, int bytes, int tag, void* region, void** request) {
      return isend(sender, data, bytes, tag, region, nullptr, request);
    };
    net.irecv = [](void* receiver, int count, void** data, int* bytes, int* tags, void** regions,
                   void** request) {
      return irecv(receiver, count, data, bytes, tags, regions, nullptr, request);
    };
  }
  if constexpr (kVersion >= 11) {
    net.init = init;
    net.listen = listen;
    net.connect = connect;
    net.finalize = finalize;
  } else {
    // A pack stands for what version 10 has added.
    net.init = [](Logger nccls, auto...) {
      void* context;
      return init(&context, 0, nullptr, nccls, nullptr);
    };
    net.listen = [](int device, void* handle, void** listener) {
      return listen(nullptr, device, handle, listener);
    };
  }
  if constexpr (kVersion == 10) {
    net.connect = [](int device, void*, void* handle, void** sender, void**) {
      return connect(nullptr, device, handle, sender, nullptr);
    };
  } else if constexpr (kVersion == 8) {
    net.connect = [](int device, void* handle, void** sender, void**) {
      return connect(nullptr, device, handle, sender, nullptr);
    };
  }
  return net;
}

}  // namespace

// NCCL takes the latest version that it knows.
extern "C" {
[[gnu::visibility("default")]] constinit Net<8> ncclNetPlugin_v8 = table<8>();
[[gnu::visibility("default")]] constinit Net<10> ncclNetPlugin_v10 = table<10>();
[[gnu::visibility("default")]] constinit Net<11> ncclNetPlugin_v11 = table<11>();
[[gnu::visibility("default")]] constinit Net<12> ncclNetPlugin_v12 = table<12>();
}

}  // namespace mixcomm::nccl
