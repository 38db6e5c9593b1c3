// How statuses become Python's exceptions.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "absl/status/statusor.h"
#include "winnow/status.h"

namespace winnow::python {

namespace nb = nanobind;

inline void Unwrap(const absl::Status& status) {
  // A signal's handler may have raised, such as KeyboardInterrupt, and so cancelled the call.
  if (PyErr_Occurred() == nullptr) {
    if (status.ok()) return;
    const nb::object error =
        nb::module_::import_("winnow.errors")
            .attr("from_status")(status.raw_code(),
                                 nb::bytes(status.message().data(), status.message().size()),
                                 ItemsAtFault(status), IsSequenceLost(status), IsNodeLost(status),
                                 ItemsLanded(status));
    PyErr_SetObject(error.type().ptr(), error.ptr());
  }
  throw nb::python_error();
}

// Any other result, such as a future, keeps its error for later.
template <typename T>
  requires(!std::is_same_v<T, absl::Status>)
T Unwrap(T result) {
  Unwrap(absl::OkStatus());
  return result;
}

template <typename T>
T Unwrap(absl::StatusOr<T> result) {
  Unwrap(result.status());
  return *std::move(result);
}

// As nb::gil_scoped_release. Once Python is exiting, it ends a daemon thread that asks for the GIL
// by unwinding its stack, which would abort the process. Such a thread sleeps instead.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

// Runs a call without the GIL, and raises its error.
template <typename Call>
auto Wait(const Call& call) {
  return Unwrap([&] {
    const WithoutGil released;
    return call();
  }());
}

}  // namespace winnow::python
