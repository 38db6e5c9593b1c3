#pragma once

#include "nodes/server.h"
#include "transport/size_check.h"
#include "winnow/operators.h"

namespace winnow::client {

// A call of OperatorsService. It keeps the first error in its arguments for Send().
class OperatorCall {
 public:
  OperatorCall(std::shared_ptr<Server> server, bool keep)
      : server_(std::move(server)), keep_(keep) {}

  v1::SessionRequest* operator->() { return &request_; }
  // For a request that has the field `keep`.
  template <typename Request>
  Request& Begin(Request* request) {
    if (keep_) request->mutable_keep()->set_idempotency_key(NewKey());
    return *request;
  }
  static std::string NewKey();

  // Sets the message's tensor of that name, if there is a view.
  void Put(wire::Message& message, const std::string& field, const std::optional<TensorView>& view);
  void Put(v1::Pattern& message, const SparsePattern& pattern);

  absl::StatusOr<v1::SessionResponse> Send();
  // Sends, and returns the tensors that are the reply's fields, in order.
  absl::StatusOr<std::vector<Tensor>> Results();
  absl::StatusOr<Tensor> Result();

  // Renews the lease while the handle is referred to, and then, if it is `owned`, releases it.
  Handle Hold(const std::string& handle, double lease_seconds, bool owned = true) const;

 private:
  std::shared_ptr<Server> server_;
  bool keep_;
  v1::SessionRequest request_;
  SizeCheck sizes_{*server_->connection};
  absl::Status status_;
};

}  // namespace winnow::client
