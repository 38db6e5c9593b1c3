#include "operators/operator_call.h"

#include "transport/convert.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

struct Held {
  Held(std::shared_ptr<Server> client, std::string name, bool is_owned)
      : server(std::move(client)), handle(std::move(name)), owned(is_owned) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    if (owned) server->leases.Drop(handle);
  }

  std::shared_ptr<Server> server;
  std::string handle;
  bool owned;
};

v1::Tensor& TensorAt(wire::Message& message, const google::protobuf::FieldDescriptor* field) {
  return static_cast<v1::Tensor&>(*message.GetReflection()->MutableMessage(&message, field));
}

}  // namespace

std::string OperatorCall::NewKey() { return RandomHex(kKeyDigits); }

void OperatorCall::Put(wire::Message& message, const std::string& field,
                       const std::optional<TensorView>& view) {
  if (view && status_.ok()) status_ = sizes_.Add(field, *view);
  if (!view || !status_.ok()) return;
  status_.Update(
      Encode(*view, field, TensorAt(message, message.GetDescriptor()->FindFieldByName(field))));
}

void OperatorCall::Put(v1::Pattern& message, const SparsePattern& pattern) {
  Put(message, "topk", pattern.topk);
  Put(message, "groups", pattern.groups);
  Put(message, "offsets", pattern.offsets);
  Put(message, "columns", pattern.columns);
  if (pattern.handle != nullptr) message.set_handle(*pattern.handle);
}

absl::StatusOr<v1::SessionResponse> OperatorCall::Send() {
  WINNOW_RETURN_IF_ERROR(status_);
  // The call may need the room of results that the caller is done with.
  WINNOW_RETURN_IF_ERROR(server_->leases.AwaitDropped());
  return server_->connection->Call(request_);
}

absl::StatusOr<std::vector<Tensor>> OperatorCall::Results() {
  WINNOW_ASSIGN_OR_RETURN(v1::SessionResponse reply, Send());
  wire::Message& body =
      *v1::SessionResponse::GetReflection()->MutableMessage(&reply, wire::BodyField(reply));
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  body.GetReflection()->ListFields(body, &fields);
  std::vector<Tensor> results;
  for (const auto* field : fields) {
    v1::Tensor& tensor = TensorAt(body, field);
    results.push_back(Take(tensor));
    if (keep_) results.back().handle = Hold(tensor.handle(), tensor.lease_seconds());
  }
  return results;
}

absl::StatusOr<Tensor> OperatorCall::Result() {
  WINNOW_ASSIGN_OR_RETURN(std::vector<Tensor> results, Results());
  return std::move(results.front());
}

Handle OperatorCall::Hold(const std::string& handle, double lease_seconds, bool owned) const {
  const auto held = std::make_shared<Held>(server_, handle, owned);
  const auto holder = server_->leases.Hold(handle, held, absl::Seconds(lease_seconds));
  return {holder, &static_cast<const Held*>(holder.get())->handle};
}

}  // namespace winnow::client
