// AttentionService's methods.
#include "server/messages/attention.h"

#include "server/engine/sequences/attention.h"
#include "server/messages/fields.h"
#include "server/messages/method.h"
#include "winnow/status_macros.h"

namespace winnow::messages {
namespace {

static_assert(static_cast<int>(Selection::Method::kSample) == v1::METHOD_SAMPLE &&
              static_cast<int>(Selection::Method::kBlocks) == v1::Method_MAX);

// For any of the four requests.
BatchRequest ViewBatch(const auto& request) {
  BatchRequest batch = {.cache = request.cache()};
  batch.items.reserve(request.items_size());
  for (const v1::Item& item : request.items()) {
    batch.items.push_back(
        {item.sequence(), item.layer(), item.tokens(), item.position(), item.serial()});
    if (item.has_selection()) batch.items.back().selection = DecodeSelection(item.selection());
  }
  if constexpr (requires { request.k(); }) {
    batch.k = View(request.k());
    batch.v = If(request.has_v(), View(request.v()));
  }
  if constexpr (requires { request.q(); }) {
    batch.q = View(request.q());
    batch.options = DecodeOptions(request.options());
  }
  if constexpr (requires { request.positions(); }) batch.positions = View(request.positions());
  return batch;
}

// `make_job` is the engine's Attend or Step.
absl::Status RunAttention(auto make_job, Scheduler& scheduler, const auto& request,
                          v1::AttentionResult& out, const CallOptions& call) {
  const BatchRequest batch = ViewBatch(request);
  AttentionResult result;
  WINNOW_RETURN_IF_ERROR(scheduler.Run(make_job(batch, result, call), SequencesOf(request), call));
  Move(result, call, out);
  return absl::OkStatus();
}

absl::Status Append(Scheduler& scheduler, const v1::AppendRequest& request,
                    v1::AppendResponse& /*response*/, const CallOptions& call) {
  const BatchRequest batch = ViewBatch(request);
  return scheduler.Run(winnow::Append(batch, call), SequencesOf(request), call);
}

absl::Status Attend(Scheduler& scheduler, const v1::AttendRequest& request,
                    v1::AttendResponse& response, const CallOptions& call) {
  return RunAttention(winnow::Attend, scheduler, request, *response.mutable_result(), call);
}

absl::Status Step(Scheduler& scheduler, const v1::StepRequest& request, v1::StepResponse& response,
                  const CallOptions& call) {
  return RunAttention(winnow::Step, scheduler, request, *response.mutable_result(), call);
}

absl::Status Score(Scheduler& scheduler, const v1::ScoreRequest& request,
                   v1::ScoreResponse& response, const CallOptions& call) {
  const BatchRequest batch = ViewBatch(request);
  Scores result;
  WINNOW_RETURN_IF_ERROR(
      scheduler.Run(winnow::Score(batch, result, call), SequencesOf(request), call));
  Move(result.scores, *response.mutable_scores());
  Move(result.counts, *response.mutable_counts());
  return absl::OkStatus();
}

}  // namespace

Selection DecodeSelection(const v1::Selection& in) {
  return {.budget = If(in.has_budget(), in.budget()),
          .ratio = If(in.has_ratio(), in.ratio()),
          .sinks = If(in.has_sinks(), in.sinks()),
          .recent = If(in.has_recent(), in.recent()),
          .shared = in.shared(),
          .dense = in.dense(),
          .mass = If(in.has_mass(), in.mass()),
          .method = If(in.method() != v1::METHOD_UNSPECIFIED,
                       static_cast<Selection::Method>(in.method())),
          .prefill_mass = If(in.has_prefill_mass(), in.prefill_mass())};
}

BatchRequest::Options DecodeOptions(const v1::AttentionOptions& in) {
  return {.selection = If(in.has_selection(), DecodeSelection(in.selection())),
          .scale = If(in.has_scale(), in.scale()),
          .soft_cap = If(in.has_soft_cap(), in.soft_cap()),
          .sink_logits = If(in.has_sink_logits(), View(in.sink_logits())),
          .causal = !in.non_causal(),
          .blocks = If(in.has_blocks(), View(in.blocks())),
          .tokens = If(in.has_tokens(), View(in.tokens())),
          .return_blocks = in.return_blocks(),
          .return_mass = in.return_mass(),
          .return_tokens = in.return_tokens()};
}

void Move(AttentionResult& result, const CallOptions& call, v1::AttentionResult& out) {
  Move(result.output, *out.mutable_output());
  if (call.output_offset) out.mutable_output()->set_offset(*call.output_offset);
  Move(result.lse, *out.mutable_lse());
  if (result.blocks) Move(*result.blocks, *out.mutable_blocks());
  if (result.tokens) Move(*result.tokens, *out.mutable_tokens());
  if (result.weights) Move(*result.weights, *out.mutable_weights());
  if (result.mass) Move(*result.mass, *out.mutable_mass());
  out.set_bytes_read(result.bytes_read);
  out.set_dense_bytes(result.dense_bytes);
  out.set_compute_seconds(result.compute_seconds);
  out.set_bytes_fetched(result.bytes_fetched);
}

BatchRequest ViewAppend(const v1::AppendRequest& request) { return ViewBatch(request); }

std::vector<Method> AttentionMethods() {
  return {Staged(Append), Staged(Attend), Staged(Step), Staged(Score)};
}

}  // namespace winnow::messages
