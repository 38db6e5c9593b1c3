#include "server/messages/execute.h"

#include "absl/container/flat_hash_map.h"
#include "server/engine/sequences/partial_append.h"
#include "server/messages/attention.h"
#include "server/messages/limits.h"
#include "server/messages/method.h"
#include "winnow/status_macros.h"

namespace winnow::messages {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::Message;

const Method* FindMethod(const Descriptor* request) {
  static const auto* const kMethods = [] {
    auto* methods = new absl::flat_hash_map<const Descriptor*, Method>;
    for (const auto& some : {AdminMethods(), AttentionMethods(), CacheMethods(), MatrixMethods(),
                             OperatorMethods(), PageMethods(), SequenceMethods()}) {
      for (const Method& method : some) methods->emplace(method.request, method);
    }
    return methods;
  }();
  const auto found = kMethods->find(request);
  return found == kMethods->end() ? nullptr : &found->second;
}

// Runs it unless it is too large or the queue is full, and tells the observer.
absl::Status Admit(Engine& engine, const Method& method, const Message& request,
                   const CallOptions& call, absl::FunctionRef<absl::Status()> run) {
  const EngineOptions& options = engine.options();
  const Clock::time_point start = options.now();
  absl::Status status = CheckTensorLimits(request, options);
  if (status.ok() && !method.control) {
    status = call.memory->Add(static_cast<int64_t>(request.ByteSizeLong()) - call.memory->bytes());
  }
  if (status.ok()) status = run();
  options.observer->OnRequest(method.name, status.code(), options.now() - start);
  return status;
}

}  // namespace

bool IsControl(const Descriptor* request) {
  const Method* method = FindMethod(request);
  return method != nullptr && method->control;
}

absl::Status Execute(Engine& engine, const Message& request, Message& response,
                     const CallOptions& call) {
  const Method* method = FindMethod(request.GetDescriptor());
  if (method == nullptr || method->response != response.GetDescriptor()) {
    return absl::UnimplementedError(absl::StrFormat("no call takes %s and returns %s",
                                                    request.GetTypeName(), response.GetTypeName()));
  }
  return Admit(engine, *method, request, call,
               [&] { return method->run(engine, request, response, call); });
}

absl::Status ExecuteInParts(Engine& engine, const v1::AppendRequest& request,
                            NextPartMessage next_part, const CallOptions& call) {
  const auto next = [&]() -> absl::StatusOr<std::optional<AppendPart>> {
    WINNOW_ASSIGN_OR_RETURN(const v1::Part* part, next_part());
    if (part == nullptr) return std::nullopt;
    return AppendPart{part->tokens(), part->offset()};
  };
  return Admit(engine, *FindMethod(request.GetDescriptor()), request, call, [&] {
    return AppendInParts(engine.scheduler(), ViewAppend(request), SequencesOf(request), next, call);
  });
}

}  // namespace winnow::messages
