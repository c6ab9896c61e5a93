#pragma once

#include <stdexcept>
#include <string>

#include "nccl_plugin/abi.h"

namespace mixcomm::nccl {

// Becomes a warning in NCCL's log, and the result of the call. Any other exception is a
// SystemError.
struct Error : std::runtime_error {
  Error(Result result, const std::string& message) : runtime_error(message), result(result) {}
  Result result;
};

}  // namespace mixcomm::nccl
