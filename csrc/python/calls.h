#pragma once

#include <functional>

#include "core/call.h"
#include "python/python.h"

namespace mixcomm {

// `Call::set_sizes`, with the counts as the program gave them. Either may be None.
void set_sizes(Call& call, const Group& group, nb::handle counts, nb::handle recv_counts);

// Whether NCCL could overwrite the input of `call`, whose tensors are flat, before it has read it.
bool clobbers_input(const Call& call, const Group& group);

// Deals `tensors` into all_reduce calls of one dtype and device each. `check(index)` describes a
// tensor that is not of the plainest kind. If it gives nothing, there are no calls.
std::vector<Call> fuse(nb::handle tensors, Reduction reduction, size_t bucket_bytes,
                       const std::function<std::optional<Buffer>(size_t)>& check);

}  // namespace mixcomm
