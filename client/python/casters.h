// How tensors and statuses cross between Python and C++.
//
// Arrays come in through DLPack and go out as buffers, with no copy either way. NumPy has no
// bfloat16 of its own, so uint16 may stand for it; winnow/_arrays.py does the relabelling.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <span>

#include "absl/status/statusor.h"
#include "winnow/client.h"

namespace winnow::python {

namespace nb = nanobind;

template <typename T>
using Maybe = std::optional<T>;

// A Handle, as a class that Python can hold.
struct Stored {
  Handle handle;
};

void BindOperators(nb::module_& m);

inline bool Matches(nb::dlpack::dtype given, DType dtype) {
  using Code = nb::dlpack::dtype_code;
  const auto code = static_cast<Code>(given.code);
  if (given.bits != 8 * SizeOf(dtype) || given.lanes != 1) return false;
  if (dtype == DType::kBFloat16) return code == Code::Bfloat || code == Code::UInt;
  return code == (dtype == DType::kUInt8 ? Code::UInt : IsFloat(dtype) ? Code::Float : Code::Int);
}

inline int ExposeBytes(PyObject* tensor, Py_buffer* view, int flags) {
  std::string& bytes = nb::inst_ptr<Tensor>(tensor)->bytes;
  return PyBuffer_FillInfo(view, tensor, bytes.data(), std::ssize(bytes), /*readonly=*/0, flags);
}
inline const PyType_Slot kTensorSlots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(ExposeBytes)},
                                           {0, nullptr}};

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

// A future keeps its error for later.
template <typename T>
Future<T> Unwrap(Future<T> future) {
  Unwrap(absl::OkStatus());
  return future;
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

// Python passes a list where C++ takes a span.
template <typename T>
struct Parameter {
  using Type = T;
};
template <typename T>
struct Parameter<std::span<const T>> {
  using Type = const std::vector<T>&;
};

template <typename Class, typename Result, typename... Args>
auto Blocking(Result (Class::*method)(Args...) const) {
  return [method](const Class& self, typename Parameter<Args>::Type... args) {
    return Wait([&] { return (self.*method)(args...); });
  };
}

}  // namespace winnow::python

namespace nanobind::detail {

// The view is valid while the Python object lives, which the caller sees to.
template <>
struct type_caster<winnow::TensorView> {
  NB_TYPE_CASTER(winnow::TensorView, const_name("object"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    ndarray<ro, device::cpu> array;
    if (isinstance<winnow::Tensor>(source)) {
      value = inst_ptr<winnow::Tensor>(source)->view();
      return true;
    }
    if (!try_cast(source, array, /*convert=*/false)) return false;
    for (auto dtype = winnow::DType::kFloat16; dtype <= winnow::DType::kUInt8;
         dtype = static_cast<winnow::DType>(static_cast<int>(dtype) + 1)) {
      if (!winnow::python::Matches(array.dtype(), dtype)) continue;
      value = {.data = array.data(),
               .dtype = dtype,
               .shape = {array.shape_ptr(), array.shape_ptr() + array.ndim()},
               .strides = {array.stride_ptr(), array.stride_ptr() + array.ndim()}};
      return true;
    }
    return false;
  }
};

}  // namespace nanobind::detail
