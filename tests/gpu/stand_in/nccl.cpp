// A stand-in for libnccl, which keeps the habits of NCCL that a caller can get wrong.
//
// A call only queues a kernel, and a non-blocking communicator does so only once it has been
// polled. The first collective, and the first message to or from a peer, wait on the host for the
// peers' matching calls. A communicator's kernels run in order, whatever their streams, so messages
// overlap only within a group. A kernel whose peer is gone waits until it is aborted. An abort
// returns only when no communicator's kernel is running, and no graph holds one of its own. Two
// ranks of one host cannot share a GPU.
#include <nccl.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <tuple>
#include <utility>

#include "nccl_mesh.h"
#include "nccl_reductions.h"
#include "runtime.h"

using namespace stand_in;

// Never destroyed, so that a use after its end is an error and no crash.
struct ncclComm {
  std::mutex mutex;
  std::shared_ptr<Mesh> mesh;  // null once it has ended
  int rank, size;
  bool is_blocking;
  // Takes a step of the last call, and returns ncclInProgress unless that was the last.
  std::function<ncclResult_t()> unfinished;
  std::atomic<ncclResult_t> error = ncclSuccess;
  std::set<std::pair<Channel, int>> greeted;
  std::map<int, Reduction> reductions;
  int splits = 0;
  // Follows the last kernel, outside any capture (0) or within the capture of that number.
  std::map<unsigned long long, cudaEvent_t> last_kernels;
};

namespace {

// What a group holds for one communicator.
struct Calls {
  cudaStream_t stream;
  std::vector<std::function<void(Mesh&)>> collectives;
  std::vector<Transfer> messages;
};

thread_local int group_depth = 0;
thread_local std::map<ncclComm_t, Calls> group;

auto& all_mutex = *new std::mutex;
auto& all_comms = *new std::vector<ncclComm_t>;
std::atomic<int> running_kernels = 0;

ncclResult_t advance(ncclComm_t comm) {
  const std::lock_guard lock(comm->mutex);
  if (!comm->mesh) return ncclInvalidArgument;
  if (comm->error || !comm->unfinished) return comm->error;
  const ncclResult_t result = comm->unfinished();
  if (result == ncclInProgress) return result;
  comm->unfinished = nullptr;
  return comm->error = result;
}

ncclResult_t finish_if_blocking(ncclComm_t comm) {
  if (!comm->is_blocking) return ncclInProgress;
  ncclResult_t result;
  while ((result = advance(comm)) == ncclInProgress) usleep(200);
  return result;
}

// Tells the current GPU from those of other ranks, whose hosts NCCL_HOSTID may name.
size_t gpu_hash() {
  int device;
  cudaGetDevice(&device);
  const char* host = std::getenv("NCCL_HOSTID");
  return std::hash<std::string>()(host ? host : "") + device;
}

ncclResult_t create(ncclComm_t* created, std::string name, int rank, int size, bool is_blocking) {
  const auto mesh = std::make_shared<Mesh>(name, rank, size, gpu_hash());
  *created = new ncclComm{{}, mesh, rank, size, is_blocking, [mesh] {
                            if (!mesh->connect_some()) return ncclInProgress;
                            return mesh->shares_its_gpu ? ncclInvalidUsage : ncclSuccess;
                          }};
  std::lock_guard{all_mutex}, all_comms.push_back(*created);
  return finish_if_blocking(*created);
}

// The bytes that stand for NCCL's exchange of connection data.
std::vector<Transfer> greetings_for(ncclComm& comm, const Calls& calls) {
  static char byte;
  std::vector<Transfer> greetings;
  const auto greet = [&](int peer, Channel mine, Channel theirs) {
    if (!comm.greeted.emplace(mine, peer).second) return;
    greetings.push_back({mine, true, peer, &byte, 1});
    greetings.push_back({theirs, false, peer, &byte, 1});
  };
  for (int peer = 0; peer < comm.size && !calls.collectives.empty(); ++peer) {
    greet(peer, kBootstrap, kBootstrap);
  }
  for (const Transfer& message : calls.messages) {
    message.is_send ? greet(message.peer, kSenderReady, kReceiverReady)
                    : greet(message.peer, kReceiverReady, kSenderReady);
  }
  return greetings;
}

ncclResult_t launch(ncclComm& comm, Calls calls) {
  const cudaStream_t stream = calls.stream;
  cudaStreamCaptureStatus status;
  unsigned long long capture = 0;
  cudaStreamGetCaptureInfo(stream, &status, &capture);
  cudaEvent_t& last_kernel = comm.last_kernels[capture];
  if (!last_kernel) cudaEventCreateWithFlags(&last_kernel, cudaEventDisableTiming);
  Task kernel = [mesh = comm.mesh, calls = std::move(calls)] {
    ++running_kernels;
    for (const auto& collective : calls.collectives) collective(*mesh);
    mesh->exchange(calls.messages);
    --running_kernels;
  };
  const bool failed = cudaStreamWaitEvent(stream, last_kernel) ||
                      enqueue(stream, std::move(kernel)) || cudaEventRecord(last_kernel, stream);
  return failed ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t start(ncclComm_t comm, Calls calls) {
  const std::lock_guard lock(comm->mutex);
  if (!comm->mesh || comm->unfinished) return ncclInvalidArgument;
  if (comm->error) return comm->error;
  std::vector<Transfer> greetings = greetings_for(*comm, calls);
  int idle_polls = !comm->is_blocking;
  comm->unfinished = [=, calls = std::move(calls)]() mutable {
    if (idle_polls-- > 0 || !comm->mesh->exchange_some(greetings)) return ncclInProgress;
    return launch(*comm, std::move(calls));
  };
  return ncclSuccess;
}

Calls& calls_of(ncclComm_t comm, cudaStream_t stream) {
  // NCCL would order the kernel on all of a group's streams, which nothing here needs.
  Calls& calls = group.try_emplace(comm, stream).first->second;
  if (calls.stream != stream) std::abort();
  return calls;
}

ncclResult_t add_collective(ncclComm_t comm, cudaStream_t stream, std::function<void(Mesh&)> run) {
  ncclGroupStart();
  calls_of(comm, stream).collectives.push_back(std::move(run));
  return ncclGroupEnd();
}

ncclResult_t add_message(ncclComm_t comm, cudaStream_t stream, Transfer message) {
  if (message.peer < 0 || message.peer >= comm->size) return ncclInvalidArgument;
  ncclGroupStart();
  calls_of(comm, stream).messages.push_back(message);
  return ncclGroupEnd();
}

// Reduces `count` elements of each rank's `x`, from `rank * step` on, into `out` if there is one.
ncclResult_t add_reduction(const void* x, void* out, size_t count, size_t step, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  if (op >= ncclNumOps && !comm->reductions.contains(op)) return ncclInvalidArgument;
  const Reduction reduction = op < ncclNumOps ? Reduction{op} : comm->reductions[op];
  return add_collective(comm, stream, [=](Mesh& mesh) {
    with_type(type, [&]<class T>(T) {
      const T* first = static_cast<const T*>(x);
      std::vector<T> mine(first, first + step * (mesh.size - 1) + count);
      reduction.scale<T>(mine, mesh.size);
      const std::vector<char> rows = mesh.collect(mine.data(), count * sizeof(T), step * sizeof(T));
      if (!out) return;
      reduction.fold<T>({static_cast<T*>(out), count}, (const T*)rows.data(), mesh.size);
    });
  });
}

ncclResult_t add_gather(const void* x, void* out, size_t bytes, size_t step, ncclComm_t comm,
                        cudaStream_t stream) {
  return add_collective(comm, stream, [=](Mesh& mesh) {
    std::ranges::copy(mesh.collect(x, bytes, step), static_cast<char*>(out));
  });
}

}  // namespace

// For tests: every communicator that exists now reports a network error.
extern "C" void standInBreakNetwork() {
  const std::lock_guard lock(all_mutex);
  for (ncclComm_t comm : all_comms) comm->error = ncclRemoteError;
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
      // clang-format off
    case ncclSuccess:            return "no error";
    case ncclRemoteError:        return "there was a network error";
    case ncclUnhandledCudaError: return "CUDA refused a call";
    default:                     return "NCCL was misused";
      // clang-format on
  }
}

const char* ncclGetLastError(ncclComm_t) { return "said the stand-in"; }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "%x-%x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config && config->magic != 0xcafebeef) return ncclInvalidArgument;
  return create(comm, id.internal, rank, size, !config || config->blocking != 0);
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config) {
  using Member = std::tuple<int, int, int>;
  const std::shared_ptr<Mesh> mesh = (std::lock_guard{comm->mutex}, comm->mesh);
  if (!mesh) return ncclInvalidArgument;
  const Member me{color, key, comm->rank};
  const std::vector<char> all = mesh->collect(&me, sizeof me, 0, kBootstrap);
  const std::string name =
      mesh->name + "/" + std::to_string(comm->splits++) + "/" + std::to_string(color);
  *child = nullptr;
  if (mesh->is_aborted) return ncclInvalidArgument;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  int rank = 0, size = 0;
  for (const Member& member : std::span((const Member*)all.data(), comm->size)) {
    if (std::get<0>(member) == color) ++size, rank += member < me;
  }
  const bool inherits = !config || config->blocking == NCCL_CONFIG_UNDEF_INT;
  return create(child, name, rank, size, inherits ? comm->is_blocking : config->blocking);
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* count) {
  *count = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (std::lock_guard{comm->mutex}, !comm->mesh) return ncclInvalidArgument;
  *state = comm->is_blocking ? comm->error.load() : advance(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  const cudaEvent_t last_kernel = (std::lock_guard{comm->mutex}, comm->last_kernels[0]);
  return last_kernel && cudaEventSynchronize(last_kernel) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  std::unique_lock lock(comm->mutex);
  if (!comm->mesh) return ncclInvalidArgument;
  comm->mesh->is_aborted = true;
  const std::weak_ptr<Mesh> in_graphs = std::exchange(comm->mesh, nullptr);
  comm->unfinished = nullptr;
  lock.unlock();
  while (running_kernels || !in_graphs.expired()) usleep(200);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (const ncclResult_t error = ncclCommFinalize(comm)) return error;
  return ncclCommAbort(comm);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* factor, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  int number = ncclNumOps;
  while (comm->reductions.contains(number)) ++number;
  Reduction& reduction = comm->reductions[number] = {ncclSum};
  if (residence == ncclScalarDevice) {
    reduction.device_factor = factor;
  } else {
    reduction.host_factor.assign(static_cast<char*>(factor), size_of(type));
  }
  *op = ncclRedOp_t(number);
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return comm->reductions.erase(op) ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth > 0) return ncclSuccess;
  ncclResult_t result = ncclSuccess;
  for (auto& [comm, calls] : std::exchange(group, {})) {
    if (const ncclResult_t error = start(comm, std::move(calls))) return error;
    result = finish_if_blocking(comm);
    if (result != ncclSuccess && result != ncclInProgress) break;
  }
  return result;
}

ncclResult_t ncclSend(const void* x, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_message(comm, stream, {kMessages, true, peer, (char*)x, count * size_of(type)});
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_message(comm, stream, {kMessages, false, peer, (char*)out, count * size_of(type)});
}

ncclResult_t ncclBroadcast(const void* x, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return add_collective(comm, stream, [=, bytes = count * size_of(type)](Mesh& mesh) {
    std::memcpy(out, mesh.collect(mesh.rank == root ? x : out, bytes, 0).data() + root * bytes,
                bytes);
  });
}

ncclResult_t ncclBcast(void* x, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(x, x, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* x, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add_gather(x, out, count * size_of(type), 0, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* x, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return add_gather(x, out, count * size_of(type), count * size_of(type), comm, stream);
}

ncclResult_t ncclGather(const void* x, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  return add_collective(comm, stream, [=, bytes = count * size_of(type)](Mesh& mesh) {
    const std::vector<char> all = mesh.collect(x, bytes, 0);
    if (mesh.rank == root) std::ranges::copy(all, static_cast<char*>(out));
  });
}

ncclResult_t ncclReduce(const void* x, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return add_reduction(x, comm->rank == root ? out : nullptr, count, 0, type, op, comm, stream);
}

ncclResult_t ncclAllReduce(const void* x, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add_reduction(x, out, count, 0, type, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* x, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add_reduction(x, out, count, count, type, op, comm, stream);
}
