// PagesService's methods.
#include "server/engine/pages/pages.h"

#include "server/messages/attention.h"
#include "server/messages/caches.h"
#include "winnow/status_macros.h"
#include "winnow/v1/pages.pb.h"

namespace winnow::messages {
namespace {

PlanRequest ViewPlan(const v1::Plan& in) {
  PlanRequest plan = {.base = in.base(),
                      .lengths = View(in.lengths()),
                      .query_starts = View(in.query_starts()),
                      .prompts = View(in.prompts()),
                      .selection = DecodeSelection(in.selection()),
                      .prefill_mass = If(in.has_prefill_mass(), in.prefill_mass()),
                      .window = If(in.has_window(), in.window()),
                      .first_head = in.first_head()};
  for (const v1::TableChange& change : in.changes()) {
    plan.changes.push_back({change.row(), change.start(), View(change.pages())});
  }
  return plan;
}

PageCall ViewCall(const auto& request) {
  return {request.front_end(), request.pages(), request.serial()};
}

absl::Status AllocatePages(Scheduler& scheduler, const v1::AllocatePagesRequest& request,
                           v1::AllocatePagesResponse& response, const CallOptions& call) {
  const v1::Keep& keep = request.keep();
  NewPages wanted = {
      .front_end = request.front_end(),
      .spec = DecodeGeometry(request.spec()),
      .count = request.count(),
      .channel_scales = If(request.has_channel_scales(), View(request.channel_scales())),
      .idempotency_key = keep.idempotency_key(),
      .lease_seconds = If(keep.has_lease_seconds(), keep.lease_seconds())};
  wanted.spec.page_tokens = If(request.spec().has_page_tokens(), request.spec().page_tokens());
  Allocation made;
  WINNOW_RETURN_IF_ERROR(
      scheduler.Run(winnow::AllocatePages(wanted, made), {wanted.front_end}, call));
  response.set_handle(made.handle);
  response.set_lease_seconds(made.lease.count());
  EncodeGeometry(made.geometry, *response.mutable_spec());
  response.mutable_spec()->set_page_tokens(made.geometry.page_tokens);
  response.set_gpu_uuid(made.gpu_uuid);
  return absl::OkStatus();
}

absl::Status StepPages(Scheduler& scheduler, const v1::StepPagesRequest& request,
                       v1::StepPagesResponse& response, const CallOptions& call) {
  const PageStep step = {ViewCall(request),
                         request.slot(),
                         request.plan_number(),
                         If(request.has_plan(), ViewPlan(request.plan())),
                         If(request.has_q(), View(request.q())),
                         If(request.has_k(), View(request.k())),
                         If(request.has_v(), View(request.v())),
                         request.layer(),
                         DecodeOptions(request.options())};
  PageStepResult result;
  WINNOW_RETURN_IF_ERROR(
      scheduler.Run(winnow::StepPages(step, result, call), {step.front_end}, call));
  response.set_plan_is_unknown(result.plan_is_unknown);
  if (result.plan_is_unknown || !step.q) return absl::OkStatus();
  Move(result.attention, call, *response.mutable_result());
  if (!request.return_lse()) response.mutable_result()->clear_lse();
  return absl::OkStatus();
}

absl::Status CopyPages(Scheduler& scheduler, const v1::CopyPagesRequest& request,
                       v1::CopyPagesResponse& /*response*/, const CallOptions& call) {
  const PagePairs pairs = {ViewCall(request), View(request.sources()), View(request.targets())};
  return scheduler.Run(winnow::CopyPages(pairs, call), {pairs.front_end}, call);
}

}  // namespace

std::vector<Method> PageMethods() {
  return {Staged(AllocatePages), Staged(StepPages), Staged(CopyPages)};
}

}  // namespace winnow::messages
