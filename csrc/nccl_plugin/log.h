// NCCL's log, which NCCL_DEBUG controls.
#pragma once

#include <atomic>
#include <string>

#include "nccl_plugin/abi.h"

namespace mixcomm::nccl {

inline std::atomic<Logger> logger = nullptr;

inline void log(LogLevel level, const std::string& text) {
  // NCCL shows its Net subsystem only if NCCL_DEBUG_SUBSYS asks for it, and Init by default.
  const unsigned long subsystems = level == LogLevel::Warn ? ~0ul : kLogInit | kLogNet;
  if (const Logger write = logger) {
    write(level, subsystems, "mixcomm", 0, "NET/mixcomm: %s", text.c_str());
  }
}

}  // namespace mixcomm::nccl
