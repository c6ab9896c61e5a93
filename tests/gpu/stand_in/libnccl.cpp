// A stand-in for libnccl that moves host memory between processes, over Unix sockets.
//
// It keeps the habits of NCCL that a caller can get wrong. A call only queues a kernel, and does so
// only once ncclCommGetAsyncError has been polled. Transfers overlap only within a group. A kernel
// whose peer is gone waits until it is aborted.
#include <nccl.h>
#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <memory>
#include <set>
#include <vector>

namespace {

enum Channel { kCollectives, kMessages, kChannels };

struct Transfer {
  bool sending;
  int peer;
  char* data;
  size_t left;
};

// A socket for each peer, channel and direction.
struct Mesh {
  ncclUniqueId id;
  int rank, size;
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
  std::vector<int> outgoing, incoming;
  std::atomic<bool> aborted = false;

  ~Mesh() {
    close(listener);
    for (int fd : outgoing) close(fd);
    for (int fd : incoming) close(fd);
  }

  sockaddr_un address_of(int whose) const {
    sockaddr_un address{AF_UNIX, {}};
    std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.40s-%d", id.internal,
                  whose);
    return address;
  }

  // Does what can be done without waiting for a peer to arrive, and says whether that was all.
  bool connect_some() {
    while (outgoing.size() < size_t(size) * kChannels) {
      const int fd = socket(AF_UNIX, SOCK_STREAM, 0);
      const sockaddr_un address = address_of(outgoing.size() / kChannels);
      if (connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
        close(fd);
        return false;
      }
      const int slot = rank * kChannels + outgoing.size() % kChannels;
      send(fd, &slot, sizeof slot, MSG_NOSIGNAL);
      outgoing.push_back(fd);
    }
    for (int fd, slot; (fd = accept(listener, nullptr, nullptr)) >= 0;) {
      if (recv(fd, &slot, sizeof slot, MSG_WAITALL) == sizeof slot) incoming[slot] = fd;
    }
    return !std::set(incoming.begin(), incoming.end()).contains(-1);
  }

  void exchange(Channel channel, std::vector<Transfer> transfers) {
    while (!aborted) {
      std::vector<pollfd> waiting;
      std::set<int> busy;  // transfers on one socket go in order
      for (auto& [sending, peer, data, left] : transfers) {
        const int fd = (sending ? outgoing : incoming)[peer * kChannels + channel];
        if (left == 0 || busy.contains(fd)) continue;
        const ssize_t moved = sending ? send(fd, data, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                      : recv(fd, data, left, MSG_DONTWAIT);
        if (moved > 0) data += moved, left -= moved;
        if (left == 0) continue;
        busy.insert(fd);
        if (moved > 0 || (moved < 0 && errno == EAGAIN)) {
          waiting.push_back({fd, short(sending ? POLLOUT : POLLIN), 0});
        }
      }
      if (busy.empty()) return;
      poll(waiting.data(), waiting.size(), 10);
    }
  }

  // Sends `bytes` at `x + peer * step` to each peer, and returns what each sent here.
  std::vector<char> collect(const void* x, size_t bytes, size_t step) {
    std::vector<char> all(bytes * size);
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < size; ++peer) {
      transfers.push_back({true, peer, (char*)x + peer * step, bytes});
      transfers.push_back({false, peer, all.data() + peer * bytes, bytes});
    }
    exchange(kCollectives, transfers);
    return all;
  }
};

// Finite values only.
template <int Mantissa, int Bias>
struct Narrow {
  uint16_t bits;

  Narrow(double value) {
    const int exponent = value == 0 ? 1 - Bias : std::max(std::ilogb(value), 1 - Bias);
    const int mantissa = std::nearbyint(std::ldexp(std::fabs(value), Mantissa - exponent));
    bits = (std::signbit(value) << 15) | (((exponent + Bias - 1) << Mantissa) + mantissa);
  }
  operator double() const {
    const int exponent = (bits & 0x7fff) >> Mantissa, mantissa = bits & ((1 << Mantissa) - 1);
    const double value = std::ldexp(mantissa + (exponent ? 1 << Mantissa : 0),
                                    std::max(exponent, 1) - Bias - Mantissa);
    return bits >> 15 ? -value : value;
  }
};

template <class T>
void fold(void* out, const std::vector<char>& all, size_t count, ncclRedOp_t op) {
  const T* rows = reinterpret_cast<const T*>(all.data());
  for (size_t i = 0; i < count; ++i) {
    T total = rows[i];
    for (size_t at = i + count; at < all.size() / sizeof(T); at += count) {
      if (op == ncclSum) total = T(total + rows[at]);
      if (op == ncclProd) total = T(total * rows[at]);
      if ((op == ncclMin && rows[at] < total) || (op == ncclMax && rows[at] > total)) {
        total = rows[at];
      }
    }
    static_cast<T*>(out)[i] = total;
  }
}

struct Type {
  size_t size;
  decltype(&fold<int>) reduce;
};
template <class T>
constexpr Type kType{sizeof(T), fold<T>};

Type type_of(ncclDataType_t type) {
  switch (type) {
      // clang-format off
    case ncclInt8:     return kType<int8_t>;
    case ncclUint8:    return kType<uint8_t>;
    case ncclInt32:    return kType<int32_t>;
    case ncclInt64:    return kType<int64_t>;
    case ncclFloat16:  return kType<Narrow<10, 15>>;
    case ncclBfloat16: return kType<Narrow<7, 127>>;
    case ncclFloat32:  return kType<float>;
    case ncclFloat64:  return kType<double>;
    default:           std::abort();
      // clang-format on
  }
}

using Kernel = std::function<void()>;

std::atomic<ncclResult_t> network_state = ncclSuccess;

thread_local struct {
  bool open = false;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Transfer> transfers;
} group;

}  // namespace

struct ncclComm {
  std::shared_ptr<Mesh> mesh = std::make_shared<Mesh>();
  std::function<bool()> unfinished;  // a step of the last call; true once it has been the last
};

namespace {

ncclResult_t launch(ncclComm_t comm, cudaStream_t stream, std::function<void(Mesh&)> body) {
  if (comm->unfinished) return ncclInvalidUsage;
  comm->unfinished = [mesh = comm->mesh, stream, body, polls = 0]() mutable {
    if (++polls < 2) return false;
    stream(new Kernel([=] { body(*mesh); }));
    return true;
  };
  return ncclInProgress;
}

ncclResult_t add_to_group(Transfer transfer, ncclComm_t comm, cudaStream_t stream) {
  if (!group.open) return ncclInvalidUsage;
  group.comm = comm;
  group.stream = stream;
  group.transfers.push_back(transfer);
  return ncclSuccess;
}

}  // namespace

extern "C" void standInRun(void* kernel) { (*std::unique_ptr<Kernel>((Kernel*)kernel))(); }
extern "C" void standInBreakNetwork() { network_state = ncclRemoteError; }

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "there was a network error" : "NCCL was misused";
}
const char* ncclGetLastError(ncclComm_t) { return "said the stand-in"; }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  unsigned long long random;
  if (getrandom(&random, sizeof random, 0) < 0) return ncclSystemError;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "nccl-stand-in-%llx", random);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->magic != 0xcafebeef || config->blocking != 0) return ncclInvalidArgument;
  *comm = new ncclComm;
  Mesh& mesh = *(*comm)->mesh;
  mesh.id = id, mesh.rank = rank, mesh.size = size;
  mesh.incoming.assign(size * kChannels, -1);
  const sockaddr_un address = mesh.address_of(rank);
  if (bind(mesh.listener, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(mesh.listener, size * kChannels) != 0) {
    return ncclSystemError;
  }
  (*comm)->unfinished = [&mesh] { return mesh.connect_some(); };
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (comm->unfinished && comm->unfinished()) comm->unfinished = nullptr;
  *state = comm->unfinished ? ncclInProgress : network_state.load();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->mesh->aborted = true;
  network_state = ncclSuccess;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* x, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return launch(comm, stream, [=, bytes = count * type_of(type).size](Mesh& mesh) {
    std::memcpy(out, mesh.collect(x, bytes, 0).data() + root * bytes, bytes);
  });
}

ncclResult_t ncclAllGather(const void* x, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return launch(comm, stream, [=, bytes = count * type_of(type).size](Mesh& mesh) {
    std::memcpy(out, mesh.collect(x, bytes, 0).data(), bytes * mesh.size);
  });
}

ncclResult_t ncclReduce(const void* x, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return launch(comm, stream, [=, kind = type_of(type)](Mesh& mesh) {
    const std::vector<char> all = mesh.collect(x, count * kind.size, 0);
    if (mesh.rank == root) kind.reduce(out, all, count, op);
  });
}

ncclResult_t ncclAllReduce(const void* x, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return ncclReduce(x, out, count, type, op, comm->mesh->rank, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* x, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return launch(comm, stream, [=, kind = type_of(type)](Mesh& mesh) {
    kind.reduce(out, mesh.collect(x, count * kind.size, count * kind.size), count, op);
  });
}

ncclResult_t ncclSend(const void* x, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group({true, peer, (char*)x, count * type_of(type).size}, comm, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group({false, peer, (char*)out, count * type_of(type).size}, comm, stream);
}

ncclResult_t ncclGroupStart() {
  group = {};
  group.open = true;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  group.open = false;
  if (!group.comm) return ncclSuccess;
  return launch(group.comm, group.stream,
                [transfers = group.transfers](Mesh& mesh) { mesh.exchange(kMessages, transfers); });
}
