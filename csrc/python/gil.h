#pragma once

#include <Python.h>
#include <unistd.h>

#include "core/wait.h"

namespace mixcomm {

// While the interpreter shuts down, Python before 3.14 ends a daemon thread that asks for the GIL,
// by unwinding its stack. In a destructor that would abort the process, so the thread stays here.
template <class Take>
auto take_gil_or_sleep(Take take) noexcept {
  try {
    return take();
  } catch (...) {
    for (;;) pause();
  }
}

inline bool holds_gil() {
#ifdef Py_LIMITED_API
  // From Python 3.12, a thread without the GIL has no current state.
  return PyThreadState_GetDict() != nullptr;
#else
  return PyGILState_Check();
#endif
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    take_gil_or_sleep([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

class HoldingGil {
 public:
  HoldingGil() : state_(take_gil_or_sleep(PyGILState_Ensure)) {
    if (state_ == PyGILState_UNLOCKED && in_background_thread())
      thread_local const ThreadState kept;
  }
  HoldingGil(const HoldingGil&) = delete;
  ~HoldingGil() { PyGILState_Release(state_); }

 private:
  // Python would make and free a thread state each time, which costs more than a small call.
  struct ThreadState {
    ThreadState() { PyGILState_Ensure(); }
    ~ThreadState() {
      if (!Py_IsInitialized()) return;
      const PyGILState_STATE state = take_gil_or_sleep(PyGILState_Ensure);
      PyGILState_Release(PyGILState_LOCKED);
      PyGILState_Release(state);
    }
  };

  PyGILState_STATE state_;
};

}  // namespace mixcomm
