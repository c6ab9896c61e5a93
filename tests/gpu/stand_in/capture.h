// What streams and events need of stream capture.
#pragma once

#include "stream.h"

namespace stand_in {

// The point in a capture at which an event was recorded.
struct CapturedMark {
  Capture* capture = nullptr;
  int node = -1;
};

// Adds a node to the capture that the stream is in. Without a task it is only a point to wait for.
cudaError_t capture_task(Stream& stream, Task task, CapturedMark* mark = nullptr);

// Makes the stream wait within the mark's capture, which it joins if it is in none.
cudaError_t capture_wait(Stream& stream, CapturedMark mark);

// Fails, and makes all that follows in the capture fail too.
cudaError_t invalidate(Capture& capture, cudaError_t error);

}  // namespace stand_in
