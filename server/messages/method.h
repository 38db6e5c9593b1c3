// A method turns one kind of request into a call of the engine, and its result into the response.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/strings/strip.h"
#include "google/protobuf/message.h"
#include "server/engine/scheduler.h"
#include "winnow/v1/cache.pb.h"

namespace winnow::messages {

struct Method {
  using Message = google::protobuf::Message;

  std::string name;
  const google::protobuf::Descriptor* request;
  const google::protobuf::Descriptor* response;
  std::function<absl::Status(Scheduler&, const Message&, Message&, const CallOptions&)> run;
};

// The table of methods, in parts.
std::vector<Method> AdminMethods();
std::vector<Method> AttentionMethods();
std::vector<Method> CacheMethods();
std::vector<Method> MatrixMethods();
std::vector<Method> OperatorMethods();
std::vector<Method> SequenceMethods();

// The sequences that a request must have to itself.
template <typename Request>
Scheduler::Sequences SequencesOf(const Request& request) {
  Scheduler::Sequences handles;
  if constexpr (std::is_same_v<Request, v1::RenewSequencesRequest>) {
    // Renewal waits for nothing, or one long request could cost a client its other sequences.
  } else if constexpr (requires { request.items(); }) {
    handles.reserve(request.items_size());
    for (const auto& item : request.items()) handles.emplace_back(item.sequence());
  } else if constexpr (requires { request.sequences(); }) {
    handles.assign(request.sequences().begin(), request.sequences().end());
  } else if constexpr (requires { request.sequence(); }) {
    handles.emplace_back(request.sequence());
  }
  return handles;
}

// `serve` takes what Method::run does, with the messages in their own types.
template <typename Request, typename Response>
Method MethodOf(auto serve) {
  const auto run = [=](Scheduler& scheduler, const Method::Message& in, Method::Message& out,
                       const CallOptions& call) {
    return serve(scheduler, static_cast<const Request&>(in), static_cast<Response&>(out), call);
  };
  return {std::string(absl::StripSuffix(Request::descriptor()->name(), "Request")),
          Request::descriptor(), Response::descriptor(), run};
}

// For a handler that runs on the caller's thread, and waits for a job that stages work.
template <typename Request, typename Response>
Method Staged(absl::Status (*handle)(Scheduler&, const Request&, Response&, const CallOptions&)) {
  return MethodOf<Request, Response>(handle);
}

// For a handler that runs as an ImmediateJob, and so may touch the state.
template <typename Request, typename Response>
Method Immediate(absl::Status (*handle)(State&, Tenant&, const Request&, Response&)) {
  return MethodOf<Request, Response>(
      [=](Scheduler& scheduler, const Request& request, Response& response, const auto& call) {
        const auto work = [&](State& state, Tenant& tenant) {
          return handle(state, tenant, request, response);
        };
        return scheduler.Run(std::make_unique<ImmediateJob>(work), SequencesOf(request), call);
      });
}

}  // namespace winnow::messages
