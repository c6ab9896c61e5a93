// The one guard around a call into a library: MPI, Gloo, NCCL, or any other.
#pragma once

#include "python/python.h"

namespace mixcomm {

// A library sees a broken connection where a rank has died or left. The control plane gets this
// long to name that cause.
inline constexpr Seconds kGraceTime{0.5};

// For a static: making a string for each look-up of an attribute would cost more than the look-up.
inline nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

inline void blame_library(Group& group, BackendId backend, const std::string& error) {
  group.fail({Failure::Cause::Library,
              {group.world_rank()},
              backend_info(backend).name + " failed on " + name_ranks({group.world_rank()}) + ": " +
                  error});
}

// Runs `body` with the GIL, which the caller does not hold. Whatever breaks it off leaves the
// ranks out of step, and so fails the group: for the library's error, unless a better explanation
// comes within `grace`. If the call is not `cancellable`, a failure meanwhile ends the process.
template <class Body>
void call_library(Group& group, BackendId backend, bool cancellable, Seconds grace,
                  const Body& body) {
  struct Uncancellable {
    explicit Uncancellable(Waits& all) : waits(all) { waits.set_uncancellable(true); }
    ~Uncancellable() { waits.set_uncancellable(false); }
    Waits& waits;
  };
  std::string error;
  try {
    return in_python(group, [&] {
      std::optional<Uncancellable> uncancellable;
      if (!cancellable) uncancellable.emplace(group.waits());
      body();
    });
  } catch (const Interrupt& interrupt) {
    group.abort("was interrupted in a call on " + backend_info(backend).name + ": " +
                interrupt.what());
    throw;
  } catch (const Failed& failed) {
    group.fail(failed.failure());
  } catch (const std::exception& other) {
    error = other.what();
  }
  group.failure().await([] { return false; }, grace);
  blame_library(group, backend, error);
  group.raise();
}

}  // namespace mixcomm
