// Stream capture and graphs, with CUDA's rules for what a capture forbids.
#include "capture.h"

#include <map>
#include <set>
#include <utility>
#include <vector>

namespace stand_in {
namespace {

struct Node {
  Stream* stream;
  Task task;
  int previous;  // on the same stream, or -1
  int awaited;   // through an event, or -1
};

}  // namespace
}  // namespace stand_in

struct CUgraph_st {
  stand_in::Stream* origin;
  std::vector<stand_in::Node> nodes;
};

struct CUgraphExec_st {
  CUgraph_st graph;
  // Branches run side by side, so that a missing dependency shows.
  std::map<stand_in::Stream*, stand_in::Stream*> branches;
  stand_in::Mark last_launch;
};

namespace stand_in {

// Never destroyed, since events point to it.
struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  CUgraph_st* graph;
  std::thread::id thread = std::this_thread::get_id();
  bool is_invalid = false;
  std::map<Stream*, int> last_nodes;
};

namespace {

auto& mutex = *new std::recursive_mutex;
auto& ongoing = *new std::set<Capture*>;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

int add_node(Capture& capture, Stream& stream, Task task, int awaited) {
  int& last = capture.last_nodes.try_emplace(&stream, -1).first->second;
  capture.graph->nodes.push_back({&stream, std::move(task), last, awaited});
  stream.capture = &capture;
  return last = capture.graph->nodes.size() - 1;
}

// Whether the stream that began the capture has waited for all the work in it.
bool is_joined(const Capture& capture) {
  const std::vector<Node>& nodes = capture.graph->nodes;
  std::set<int> awaited{capture.last_nodes.at(capture.graph->origin)};
  for (int i = nodes.size() - 1; i >= 0; --i) {
    if (awaited.contains(i)) {
      awaited.insert({nodes[i].previous, nodes[i].awaited});
    } else if (nodes[i].task) {
      return false;
    }
  }
  return true;
}

bool forbids_unsafe_calls(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == std::this_thread::get_id()) {
    return capture.mode != cudaStreamCaptureModeRelaxed;
  }
  return thread_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
}

}  // namespace

cudaError_t invalidate(Capture& capture, cudaError_t error) {
  const std::lock_guard lock(mutex);
  capture.is_invalid = true;
  return fail(error);
}

cudaError_t check_unsafe_call() {
  const std::lock_guard lock(mutex);
  for (Capture* capture : ongoing) {
    if (forbids_unsafe_calls(*capture)) {
      return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
    }
  }
  return cudaSuccess;
}

cudaError_t capture_task(Stream& stream, Task task, CapturedMark* mark) {
  const std::lock_guard lock(mutex);
  Capture* capture = stream.capture;
  if (!capture || capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  const int node = add_node(*capture, stream, std::move(task), -1);
  if (mark) *mark = {capture, node};
  return cudaSuccess;
}

cudaError_t capture_wait(Stream& stream, CapturedMark mark) {
  const std::lock_guard lock(mutex);
  Capture& capture = *mark.capture;
  if (!ongoing.contains(&capture)) return fail(cudaErrorInvalidValue);
  if (capture.is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (&stream == &stream_of(nullptr)) return invalidate(capture, cudaErrorStreamCaptureImplicit);
  if (stream.capture && stream.capture != &capture) {
    return invalidate(capture, cudaErrorStreamCaptureMerge);
  }
  add_node(capture, stream, nullptr, mark.node);
  return cudaSuccess;
}

}  // namespace stand_in

using namespace stand_in;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  static unsigned long long count = 0;
  const std::lock_guard lock(mutex);
  Stream& stream = stream_of(handle);
  if (&stream == &stream_of(nullptr)) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream.capture) return fail(cudaErrorIllegalState);
  auto* capture = new Capture{++count, mode, new CUgraph_st{&stream}};
  ongoing.insert(capture);
  add_node(*capture, stream, nullptr, -1);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const std::lock_guard lock(mutex);
  *graph = nullptr;
  Capture* capture = stream_of(handle).capture;
  if (!capture) return fail(cudaErrorIllegalState);
  if (capture->graph->origin != &stream_of(handle)) return fail(cudaErrorStreamCaptureUnmatched);
  ongoing.erase(capture);
  for (const auto& [stream, node] : capture->last_nodes) stream->capture = nullptr;
  if (capture->is_invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (!is_joined(*capture)) return fail(cudaErrorStreamCaptureUnjoined);
  *graph = capture->graph;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* count) {
  if (count) *count = 0;  // Nodes have no handles here.
  *status = cudaStreamCaptureStatusNone;
  if (const Capture* capture = stream_of(handle).capture) {
    const std::lock_guard lock(mutex);
    *status =
        capture->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id) *id = capture->id;
    if (graph) *graph = capture->graph;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) return fail(cudaErrorNotSupported);
  *count = 0;
  for (const Node& node : graph->nodes) *count += bool(node.task);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  const std::lock_guard lock(mutex);
  Stream& launcher = stream_of(handle);
  if (launcher.capture) return invalidate(*launcher.capture, cudaErrorStreamCaptureUnsupported);
  launcher.wait_for(executable->last_launch);
  executable->branches[executable->graph.origin] = &launcher;
  std::vector<Mark> marks;
  for (const Node& node : executable->graph.nodes) {
    Stream*& stream = executable->branches[node.stream];
    if (!stream) stream = new Stream(launcher.device);
    if (node.awaited >= 0) stream->wait_for(marks[node.awaited]);
    if (node.task) stream->put(node.task);
    marks.push_back(stream->mark());
  }
  executable->last_launch = launcher.mark();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
