// How statuses become Python's exceptions.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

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

// Runs a call without the GIL, and raises its error.
template <typename Call>
auto Wait(const Call& call) {
  return Unwrap([&] {
    const nb::gil_scoped_release release;
    return call();
  }());
}

}  // namespace winnow::python
