// How the client's tensors and calls cross between Python and C++.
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

#include "dlpack.h"
#include "errors.h"
#include "winnow/client.h"

namespace winnow::python {

template <typename T>
using Maybe = std::optional<T>;

// A Handle, as a class that Python can hold.
struct Stored {
  Handle handle;
};

void BindOperators(nb::module_& m);

inline int ExposeBytes(PyObject* tensor, Py_buffer* view, int flags) {
  std::string& bytes = nb::inst_ptr<Tensor>(tensor)->bytes;
  return PyBuffer_FillInfo(view, tensor, bytes.data(), std::ssize(bytes), /*readonly=*/0, flags);
}
inline const PyType_Slot kTensorSlots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(ExposeBytes)},
                                           {0, nullptr}};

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
    const std::optional<winnow::DType> dtype = winnow::python::DTypeOf(array.dtype());
    if (!dtype) return false;
    value = {.data = array.data(),
             .dtype = *dtype,
             .shape = {array.shape_ptr(), array.shape_ptr() + array.ndim()},
             .strides = {array.stride_ptr(), array.stride_ptr() + array.ndim()}};
    return true;
  }
};

}  // namespace nanobind::detail
