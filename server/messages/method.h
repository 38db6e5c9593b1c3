// A method turns one kind of request into a call of the engine, and its result into the response.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/strings/strip.h"
#include "google/protobuf/message.h"
#include "server/engine/engine.h"

namespace winnow::messages {

struct Method {
  using Message = google::protobuf::Message;

  std::string name;
  const google::protobuf::Descriptor* request;
  const google::protobuf::Descriptor* response;
  std::function<absl::Status(Engine&, const Message&, Message&, const CallOptions&)> run;
  // It renews, frees, drains or only looks, so no full queue refuses it.
  bool control = false;
};

// The table of methods, in parts.
std::vector<Method> AdminMethods();
std::vector<Method> AttentionMethods();
std::vector<Method> CacheMethods();
std::vector<Method> MatrixMethods();
std::vector<Method> OperatorMethods();
std::vector<Method> PageMethods();
std::vector<Method> SequenceMethods();

// The sequences that a request must have to itself.
template <typename Request>
Scheduler::Sequences SequencesOf(const Request& request) {
  Scheduler::Sequences handles;
  if constexpr (requires { request.items(); }) {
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
  const auto run = [=](Engine& engine, const Method::Message& in, Method::Message& out,
                       const CallOptions& call) {
    return serve(engine, static_cast<const Request&>(in), static_cast<Response&>(out), call);
  };
  return {std::string(absl::StripSuffix(Request::descriptor()->name(), "Request")),
          Request::descriptor(), Response::descriptor(), run};
}

// For a handler that runs on the caller's thread, and waits for jobs.
template <typename Request, typename Response>
Method Staged(absl::Status (*handle)(Scheduler&, const Request&, Response&, const CallOptions&)) {
  return MethodOf<Request, Response>(
      [=](Engine& engine, const Request& request, Response& response, const auto& call) {
        return handle(engine.scheduler(), request, response, call);
      });
}

// For a handler of control that needs no job.
template <typename Request, typename Response>
Method Direct(absl::Status (*handle)(Engine&, const Request&, Response&, const CallOptions&)) {
  Method method = MethodOf<Request, Response>(handle);
  method.control = true;
  return method;
}

// What a handler that runs as an ImmediateJob may touch.
struct Scope {
  State& state;
  Tenant& tenant;
  const CallOptions& call;
};

template <typename Request, typename Response>
Method Immediate(absl::Status (*handle)(const Scope&, const Request&, Response&),
                 bool control = false) {
  Method method = MethodOf<Request, Response>(
      [=](Engine& engine, const Request& request, Response& response, const auto& call) {
        auto job = std::make_unique<ImmediateJob>([&](State& state, Tenant& tenant) {
          return handle({state, tenant, call}, request, response);
        });
        const auto run = control ? &Scheduler::Continue : &Scheduler::Run;
        return (engine.scheduler().*run)(std::move(job), SequencesOf(request), call);
      });
  method.control = control;
  return method;
}

Method Control(auto handle) { return Immediate(handle, /*control=*/true); }

}  // namespace winnow::messages
