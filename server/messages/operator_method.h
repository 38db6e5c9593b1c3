// What the methods of OperatorsService have in common.
#pragma once

#include "server/engine/operators/operators.h"
#include "server/messages/fields.h"
#include "server/messages/method.h"
#include "winnow/v1/operators.pb.h"

namespace winnow::messages {

// For any message with a handle and a lease.
void SetReceipt(const ops::Receipt& receipt, auto& out) {
  out.set_handle(receipt.handle);
  out.set_lease_seconds(receipt.lease.count());
}

// An operator's argument for a result, which moves into the reply's tensor once the operator has
// returned. With a null tensor, the result is not wanted.
class Into {
 public:
  explicit Into(v1::Tensor* out) : out_(out) {}
  Into(const Into&) = delete;
  Into& operator=(const Into&) = delete;
  ~Into() {
    if (out_ == nullptr) return;
    Move(output_.tensor, *out_);
    SetReceipt(output_.receipt, *out_);
  }

  // NOLINTBEGIN(google-explicit-constructor): it stands for the result.
  operator ops::Output&() { return output_; }
  operator ops::Output*() { return out_ == nullptr ? nullptr : &output_; }
  // NOLINTEND(google-explicit-constructor)

 private:
  v1::Tensor* out_;
  ops::Output output_;
};

std::optional<ops::Keep> KeepOf(const auto& request) {
  if constexpr (requires { request.keep(); }) {
    const v1::Keep& keep = request.keep();
    if (request.has_keep()) {
      return ops::Keep{keep.idempotency_key(), If(keep.has_lease_seconds(), keep.lease_seconds())};
    }
  }
  return std::nullopt;
}

// A call whose matrix was changed by another while it planned its work plans again.
template <typename Request, typename Response>
Method Operator(absl::Status (*handle)(ops::Caller&, const Request&, Response&)) {
  return MethodOf<Request, Response>(
      [=](Engine& engine, const Request& request, Response& response, const auto& call) {
        for (;; response.Clear()) {
          ops::Caller caller(engine.scheduler(), call, KeepOf(request));
          if (auto status = handle(caller, request, response); !absl::IsAborted(status)) {
            return status;
          }
        }
      });
}

}  // namespace winnow::messages
