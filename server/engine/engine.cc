#include "server/engine/engine.h"

#include "absl/container/flat_hash_map.h"
#include "absl/strings/strip.h"
#include "server/engine/admin.h"
#include "server/engine/attention.h"
#include "server/engine/caches.h"
#include "server/engine/limits.h"
#include "server/engine/operators/operators.h"
#include "server/engine/reads.h"
#include "server/engine/sequences.h"

namespace winnow {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::Message;

// The sequences that a request must have to itself.
template <typename Request>
std::vector<absl::string_view> SequencesOf(const Request& request) {
  std::vector<absl::string_view> handles;
  if constexpr (std::is_same_v<Request, v1::RenewSequencesRequest>) {
    // Renewal waits for nothing, or one long request could cost a client its other sequences.
  } else if constexpr (requires { request.items(); }) {
    for (const auto& item : request.items()) handles.emplace_back(item.sequence());
  } else if constexpr (requires { request.sequences(); }) {
    handles.assign(request.sequences().begin(), request.sequences().end());
  } else if constexpr (requires { request.sequence(); }) {
    handles.emplace_back(request.sequence());
  }
  return handles;
}

struct Method {
  std::string name;
  const Descriptor* response;
  std::function<absl::Status(Scheduler&, const Message&, Message&, const CallOptions&)> run;
};

template <typename Request, typename Response, typename Serve>
std::pair<const Descriptor*, Method> Register(Serve serve) {
  const auto run = [=](Scheduler& scheduler, const Message& in, Message& out,
                       const CallOptions& call) {
    return serve(scheduler, static_cast<const Request&>(in), static_cast<Response&>(out), call);
  };
  const std::string name(absl::StripSuffix(Request::descriptor()->name(), "Request"));
  return {Request::descriptor(), {name, Response::descriptor(), run}};
}

template <typename Request, typename Response>
auto Staged(std::unique_ptr<Job> (*make_job)(const Request&, Response&, const CallOptions&)) {
  return Register<Request, Response>(
      [=](Scheduler& scheduler, const Request& request, Response& response, const auto& call) {
        return scheduler.Run(make_job(request, response, call), SequencesOf(request), call);
      });
}

template <typename Request, typename Response>
auto Immediate(absl::Status (*handle)(State&, const Request&, Response&)) {
  return Register<Request, Response>(
      [=](Scheduler& scheduler, const Request& request, Response& response, const auto& call) {
        const auto work = [&, handle](State& state) { return handle(state, request, response); };
        return scheduler.Run(std::make_unique<ImmediateJob>(work), SequencesOf(request), call);
      });
}

// A call whose matrix was changed by another while it planned its work plans again.
template <typename Request, typename Response>
auto Operator(absl::Status (*handle)(ops::Caller&, const Request&, Response&)) {
  return Register<Request, Response>(
      [=](Scheduler& scheduler, const Request& request, Response& response, const auto& call) {
        for (;; response.Clear()) {
          ops::Caller caller(scheduler, call);
          if (auto status = handle(caller, request, response); !absl::IsAborted(status)) {
            return status;
          }
        }
      });
}

const Method* FindMethod(const Descriptor* request) {
  static const auto* const kMethods = new absl::flat_hash_map<const Descriptor*, Method>{
      Staged(Append),
      Staged(Attend),
      Staged(Step),
      Staged(Score),
      Staged(ReadSequence),
      Staged(ReadRepresentations),
      Immediate(CreateCache),
      Immediate(DescribeCache),
      Immediate(ListCaches),
      Immediate(DeleteCache),
      Immediate(CreateSequences),
      Immediate(ForkSequences),
      Immediate(TruncateSequences),
      Immediate(ReserveSequences),
      Immediate(RenewSequences),
      Immediate(ReleaseSequences),
      Immediate(DescribeSequences),
      Immediate(GetStatus),
      Immediate(ListSequences),
      Immediate(EvictSequences),
      Immediate(Drain),
      Operator(ops::StoreTensor),
      Operator(ops::ReadTensor),
      Operator(ops::StorePattern),
      Operator(ops::BlockMeans),
      Operator(ops::TopK),
      Operator(ops::SparseDotProduct),
      Operator(ops::SparseDotProductBackward),
      Operator(ops::SparseWeightedAverage),
      Operator(ops::SparseWeightedAverageBackward),
      Operator(ops::ClusterQueries),
      Operator(ops::Aggregate),
      Operator(ops::Broadcast),
      Operator(ops::Softmax),
      Operator(ops::SoftmaxBackward),
      Operator(ops::SparseAttention),
      Operator(ops::SparseAttentionBackward),
      Operator(ops::CreateMatrix),
      Operator(ops::ReadMatrix),
      Operator(ops::WriteMatrix),
      Operator(ops::BlockMatmul),
      Operator(ops::SampledProduct),
      Operator(ops::BlockNorm),
      Operator(ops::BlockReplace),
      Operator(ops::Prune),
  };
  const auto found = kMethods->find(request);
  return found == kMethods->end() ? nullptr : &found->second;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(std::unique_ptr<Backend> backend,
                                                       EngineOptions options) {
  WINNOW_RETURN_IF_ERROR(options.Check());
  static Observer nobody;
  if (options.observer == nullptr) options.observer = &nobody;
  WINNOW_ASSIGN_OR_RETURN(auto launches,
                          Pipeline::CreateLaunches(*backend, options.workspace_bytes));
  WINNOW_ASSIGN_OR_RETURN(Buffer memory, backend->Allocate(options.memory_bytes));
  Buffer host_memory;
  if (options.host_memory_bytes > 0) {
    WINNOW_ASSIGN_OR_RETURN(host_memory, backend->AllocateHost(options.host_memory_bytes));
  }
  return std::unique_ptr<Engine>(new Engine(std::move(backend), std::move(memory),
                                            std::move(host_memory), std::move(launches),
                                            std::move(options)));
}

Engine::Engine(std::unique_ptr<Backend> backend, Buffer memory, Buffer host_memory,
               Pipeline::Launches launches, EngineOptions options)
    : backend_(std::move(backend)),
      memory_(std::move(memory)),
      host_memory_(std::move(host_memory)),
      state_(std::move(options), *backend_, memory_.get(), host_memory_.get()),
      scheduler_(state_, std::move(launches)) {
  state_.options.observer->OnUsage(state_.usage());
}

absl::Status Engine::Execute(const Message& request, Message& response, const CallOptions& call) {
  const Method* method = FindMethod(request.GetDescriptor());
  if (method == nullptr || method->response != response.GetDescriptor()) {
    return absl::UnimplementedError(absl::StrFormat("no call takes %s and returns %s",
                                                    request.GetTypeName(), response.GetTypeName()));
  }
  return Admit(method->name, request, call,
               [&] { return method->run(scheduler_, request, response, call); });
}

absl::Status Engine::Append(const v1::AppendRequest& request, NextPart next_part,
                            const CallOptions& call) {
  return Admit("Append", request, call, [&] {
    return AppendInParts(scheduler_, request, SequencesOf(request), next_part, call);
  });
}

absl::Status Engine::Admit(const std::string& method, const Message& request,
                           const CallOptions& call, absl::FunctionRef<absl::Status()> run) {
  const Clock::time_point start = options().now();
  Quota::Hold own(quota_);
  Quota::Hold& hold = call.hold == nullptr ? own : *call.hold;
  absl::Status status = CheckTensorLimits(request, options());
  if (status.ok()) status = hold.GrowTo(static_cast<int64_t>(request.ByteSizeLong()));
  if (status.ok()) status = run();
  options().observer->OnRequest(method, status.code(), options().now() - start);
  return status;
}

int64_t Engine::ExpireLeases() {
  // The time is taken before queueing, so that a renewal that was in time is ahead in line.
  int64_t expired = 0;
  Look([&, time = options().now()](State& state) {
    for (const auto& [name, tenant] : state.tenants) expired += tenant->handles.Expire(time);
  });
  return expired;
}

Usage Engine::usage() {
  Usage usage{};
  Look([&](const State& state) { usage = state.usage(); });
  return usage;
}

void Engine::Look(absl::FunctionRef<void(State&)> work) {
  auto job = std::make_unique<ImmediateJob>([&](State& state) {
    work(state);
    return absl::OkStatus();
  });
  scheduler_.Continue(std::move(job), {}, {}).IgnoreError();  // Only the device can fail it.
}

}  // namespace winnow
