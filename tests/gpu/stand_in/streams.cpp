// CUDA's streams and events. No stream waits for the default one, as is true of torch's.
#include <chrono>
#include <vector>

#include "capture.h"

using namespace stand_in;
using Clock = std::chrono::steady_clock;

struct CUevent_st {
  struct Record {
    Mark mark;
    CapturedMark captured;
    std::shared_ptr<Clock::time_point> time;
  };

  Record get() {
    const std::lock_guard lock(mutex);
    return record;
  }

  bool is_timed;
  std::mutex mutex;
  Record record;
};

namespace {

auto& streams_mutex = *new std::mutex;
auto& streams = *new std::vector<Stream*>;

Stream* make_stream(int device, int priority) {
  const std::lock_guard lock(streams_mutex);
  return streams.emplace_back(new Stream(device, priority));
}

// The host may not ask about work that is being captured, and at times not about any.
cudaError_t check_host_may_ask(Stream& stream) {
  if (Capture* capture = stream.capture) {
    return invalidate(*capture, cudaErrorStreamCaptureUnsupported);
  }
  return check_unsafe_call();
}

cudaError_t check_host_may_ask(const CUevent_st::Record& record) {
  if (Capture* capture = record.captured.capture) {
    return invalidate(*capture, cudaErrorCapturedEvent);
  }
  return check_unsafe_call();
}

}  // namespace

Stream& stand_in::stream_of(cudaStream_t handle) {
  static Stream* const defaults[kDevices] = {make_stream(0, 0), make_stream(1, 0)};
  if (!handle || handle == cudaStreamLegacy) return *defaults[use_device()];
  return *reinterpret_cast<Stream*>(handle);
}

cudaError_t stand_in::enqueue(cudaStream_t handle, Task task) {
  Stream& stream = stream_of(handle);
  if (stream.capture) return capture_task(stream, std::move(task));
  stream.put(std::move(task));
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return enqueue(stream, [=] { function(argument); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  if (flags != cudaStreamNonBlocking) return fail(cudaErrorNotSupported);
  *stream = reinterpret_cast<cudaStream_t>(make_stream(use_device(), priority));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = stream_of(stream).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (const cudaError_t error = check_host_may_ask(stream_of(stream))) return error;
  return stream_of(stream).mark().is_reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (const cudaError_t error = check_host_may_ask(stream_of(stream))) return error;
  stream_of(stream).mark().wait();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  std::vector<Mark> marks;
  {
    const std::lock_guard lock(streams_mutex);
    for (Stream* stream : streams) {
      if (stream->device == use_device()) marks.push_back(stream->mark());
    }
  }
  for (const Mark& mark : marks) {
    if (const cudaError_t error = check_host_may_ask(*mark.stream)) return error;
    mark.wait();
  }
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned flags) {
  if (flags != cudaEventWaitDefault) return fail(cudaErrorNotSupported);
  Stream& stream = stream_of(handle);
  const CUevent_st::Record record = event->get();
  if (record.captured.capture) return capture_wait(stream, record.captured);
  if (Capture* capture = stream.capture; capture && record.mark.stream) {
    return invalidate(*capture, cudaErrorStreamCaptureIsolation);
  }
  stream.wait_for(record.mark);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{!(flags & cudaEventDisableTiming)};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Stream& stream = stream_of(handle);
  CUevent_st::Record record;
  if (stream.capture) {
    if (const cudaError_t error = capture_task(stream, nullptr, &record.captured)) return error;
  } else {
    if (event->is_timed) {
      record.time = std::make_shared<Clock::time_point>();
      stream.put([time = record.time] { *time = Clock::now(); });
    }
    record.mark = stream.mark();
  }
  const std::lock_guard lock(event->mutex);
  event->record = std::move(record);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (flags != cudaEventRecordDefault) return fail(cudaErrorNotSupported);
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const CUevent_st::Record record = event->get();
  if (const cudaError_t error = check_host_may_ask(record)) return error;
  return record.mark.is_reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const CUevent_st::Record record = event->get();
  if (const cudaError_t error = check_host_may_ask(record)) return error;
  record.mark.wait();
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const CUevent_st::Record first = start->get(), last = end->get();
  if (!first.time || !last.time) return fail(cudaErrorInvalidResourceHandle);
  if (!first.mark.is_reached() || !last.mark.is_reached()) return cudaErrorNotReady;
  *milliseconds = std::chrono::duration<float, std::milli>(*last.time - *first.time).count();
  return cudaSuccess;
}
