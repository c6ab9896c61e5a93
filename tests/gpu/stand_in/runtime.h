// What the parts of the stand-in share, beyond CUDA's own interface.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

namespace stand_in {

constexpr int kDevices = 2;

// What a stream runs. A graph runs it again at each launch.
using Task = std::function<void()>;

// Queues the task, or adds it to the graph that the stream is capturing.
cudaError_t enqueue(cudaStream_t stream, Task task);

// The current device, on which the process now has a context.
int use_device();

// Keeps the error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);

// Fails, and spoils the capture, if one forbids this thread a call that CUDA counts as unsafe.
cudaError_t check_unsafe_call();

}  // namespace stand_in
