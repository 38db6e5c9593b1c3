// Tensors through DLPack's C exchange API (DLPack 1.2), which takes tens of nanoseconds where a
// capsule takes a microsecond. A tensor's type carries a table of its library's functions.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <memory>
#include <string>

#include "dlpack.h"
#include "errors.h"
#include "winnow/invalid.h"
#include "winnow/paged.h"

namespace winnow::python {

// These two are laid out as the standard's DLManagedTensorVersioned and DLPackExchangeAPI.
struct OwnedTensor {
  uint32_t version[2];
  void* context;
  void (*release)(OwnedTensor*);
  uint64_t flags;
  nb::dlpack::dltensor tensor;
};

struct ExchangeApi {
  using OnError = void (*)(void* context, const char* kind, const char* message);

  uint32_t version[2];
  void* older;
  int (*allocate)(nb::dlpack::dltensor* like, OwnedTensor** out, void* context, OnError on_error);
  void* unused[2];
  int (*view)(void* object, nb::dlpack::dltensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

// A view of a Python tensor, which it keeps alive.
class Exchanged {
 public:
  Exchanged(nb::handle object, const char* field) : object_(nb::borrow(object)) {
    static PyObject* const kName = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
    const nb::object table = nb::getattr(object.type(), kName, nb::none());
    if (table.is_none()) {
      Unwrap(
          Invalid("%s is a %s, and must be a torch.Tensor", field, nb::inst_name(object).c_str()));
    }
    api_ = static_cast<ExchangeApi*>(nb::cast<nb::capsule>(table).data("dlpack_exchange_api"));
    if (api_->view(object.ptr(), &tensor_) != 0 ||
        (!on_gpu() && tensor_.device.device_type != nb::device::cpu::value)) {
      PyErr_Clear();
      Unwrap(Invalid("%s is on %s, and must be a strided tensor on cpu or cuda", field,
                     Text("device")));
    }
    if (!DTypeOf(tensor_.dtype)) {
      Unwrap(Invalid("%s has dtype %s, which Winnow does not take", field, Text("dtype")));
    }
  }

  paged::Array array() const { return ArrayOf(tensor_); }

  // Where its library now enqueues work for its device.
  void* stream() const {
    void* stream = nullptr;
    if (on_gpu() &&
        api_->current_stream(tensor_.device.device_type, tensor_.device.device_id, &stream) != 0) {
      throw nb::python_error();
    }
    return stream;
  }

  // Memory on its device from its library's allocator, which knows of streams and CUDA graphs.
  using Owned = std::unique_ptr<OwnedTensor, void (*)(OwnedTensor*)>;
  Owned Allocate(int64_t bytes) const {
    nb::dlpack::dltensor like = {
        .device = tensor_.device, .ndim = 1, .dtype = nb::dtype<uint8_t>()};
    like.shape = &bytes;
    OwnedTensor* owned = nullptr;
    std::string error;
    const auto on_error = [](void* to, const char* /*kind*/, const char* message) {
      *static_cast<std::string*>(to) = message;
    };
    if (api_->allocate(&like, &owned, &error, on_error) != 0) {
      Unwrap(absl::ResourceExhaustedError(error));
    }
    return {owned, owned->release};
  }

  static paged::Array ArrayOf(const nb::dlpack::dltensor& tensor) {
    const bool on_gpu = tensor.device.device_type == nb::device::cuda::value;
    return {.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
            .dtype = *DTypeOf(tensor.dtype),
            .device = on_gpu ? tensor.device.device_id : paged::kCpu,
            .shape = {tensor.shape, tensor.shape + tensor.ndim},
            .strides = {tensor.strides, tensor.strides + tensor.ndim}};
  }

 private:
  std::string Text(const char* attribute) const {
    return nb::str(nb::handle(nb::getattr(object_, attribute))).c_str();
  }
  bool on_gpu() const { return tensor_.device.device_type == nb::device::cuda::value; }

  nb::object object_;
  const ExchangeApi* api_;
  nb::dlpack::dltensor tensor_;
};

}  // namespace winnow::python
