#pragma once

#include <functional>
#include <span>
#include <vector>

#include "server/engine/check.h"
#include "server/engine/state.h"

namespace winnow {

// Gives an operator's tensors a place on the device, and points its params at them.
class Operands {
 public:
  void In(const void*& param, const v1::Tensor& tensor) {
    Add(param, {.in = tensor.data().data(), .bytes = std::ssize(tensor.data())});
  }
  void In(const int*& param, std::span<const int> values) {
    Add(param, {.in = values.data(), .bytes = static_cast<int64_t>(values.size_bytes())});
  }
  template <typename T>
  void Out(T*& param, v1::Tensor& tensor) {
    Add(param, {.out = Elements(tensor).data(), .bytes = std::ssize(tensor.data())});
    wanted_ |= !tensor.data().empty();
  }
  void Scratch(void*& param, int64_t bytes) { Add(param, {.bytes = bytes}); }

  template <typename Params>
  absl::Status Run(State& state, const Params& params) {
    if (!wanted_) return absl::OkStatus();
    WINNOW_ASSIGN_OR_RETURN(const Page memory, state.arena.Allocate(total_bytes_));
    for (const Operand& operand : operands_) {
      Address address = memory.address() + operand.offset;
      operand.bind(address);
      if (operand.in != nullptr) state.backend.Upload(operand.in, address, operand.bytes);
    }
    state.backend.Run(params);
    for (const Operand& operand : operands_) {
      if (operand.out == nullptr) continue;
      state.backend.Download(memory.address() + operand.offset, operand.out, operand.bytes);
    }
    WINNOW_ASSIGN_OR_RETURN(const double seconds, state.backend.Finish());
    state.options.observer->OnLaunch(1, Seconds(seconds));
    return absl::OkStatus();
  }

 private:
  struct Operand {
    const void* in = nullptr;
    void* out = nullptr;
    int64_t bytes = 0;
    int64_t offset = 0;
    std::function<void(void*)> bind;
  };

  template <typename T>
  void Add(T*& param, Operand operand) {
    operand.offset = total_bytes_;
    operand.bind = [&param](void* address) { param = static_cast<T*>(address); };
    total_bytes_ += RoundUp(operand.bytes, Arena::kAlignment);
    operands_.push_back(std::move(operand));
  }

  std::vector<Operand> operands_;
  int64_t total_bytes_ = 0;
  bool wanted_ = false;  // Whether any output has elements.
};

}  // namespace winnow
