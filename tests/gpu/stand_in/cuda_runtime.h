// All that nccl.h needs of CUDA. Here a stream is a function that queues a kernel, which the
// stream's thread later passes to standInRun.
#pragma once

#include <stddef.h>

typedef void (*cudaStream_t)(void* kernel);
typedef void* cudaEvent_t;
