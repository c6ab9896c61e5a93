#pragma once

#include "core/buffer.h"
#include "python/python.h"

namespace mixcomm {

// Reads a contiguous CPU tensor or array of a common type without running Python code, and leaves
// `buffer.owner` alone. False, with no error set, for anything else.
bool read_plain_tensor(PyObject* object, Buffer& buffer);
// The same, but it also takes a tensor on a GPU.
bool read_plain_tensor_anywhere(PyObject* object, Buffer& buffer);
// The owner for the buffer of such a tensor or array.
std::shared_ptr<void> keep_memory_alive(nb::handle plain);

}  // namespace mixcomm
