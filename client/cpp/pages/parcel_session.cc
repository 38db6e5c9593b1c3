#include "parcel_session.h"

#include <algorithm>

#include "front_end.h"
#include "transport/convert.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

using paged::Listing;
using paged::RemoteCall;

template <typename T>
std::span<T> PartOf(const std::byte* parcel, RemoteCall::Part part) {
  return {reinterpret_cast<T*>(const_cast<std::byte*>(parcel) + part.offset),
          part.bytes / sizeof(T)};
}

absl::Status EncodeOptions(const RemoteCall& call, const std::byte* parcel,
                           v1::AttentionOptions& out) {
  AttentionOptions options = {.scale = call.scale,
                              .soft_cap = call.soft_cap,
                              .return_blocks = call.listing == Listing::kBlocks,
                              .return_tokens = call.listing == Listing::kTokens};
  if (call.sink_logits.bytes > 0) {
    options.sink_logits = {.data = parcel + call.sink_logits.offset,
                           .shape = {call.options.q_heads}};
  }
  return Encode(options, out);
}

// The server's lists are as wide as the longest of them, and the caller's as the plan allows.
template <typename T>
absl::Status Widen(const v1::Tensor& lists, int64_t width, T padding, std::span<T> to) {
  std::ranges::fill(to, padding);
  if (to.empty()) return absl::OkStatus();
  const size_t count = to.size() / width;
  const size_t bytes = lists.data().size() / count;
  if (bytes > width * sizeof(T)) return absl::DataLossError("the server's lists are too wide");
  for (size_t i = 0; i < count; ++i) {
    lists.data().copy(reinterpret_cast<char*>(&to[i * width]), bytes, i * bytes);
  }
  return absl::OkStatus();
}

// All but the output, which the Call has put there.
absl::Status Deliver(const RemoteCall& call, const v1::AttentionResult& result, std::byte* parcel) {
  WINNOW_RETURN_IF_ERROR(Unpack(result.lse(), "lse", PartOf<std::byte>(parcel, call.lse)));
  WINNOW_RETURN_IF_ERROR(Widen(call.listing == Listing::kTokens ? result.tokens() : result.blocks(),
                               call.list_width, -1, PartOf<int>(parcel, call.entries)));
  return Widen(result.weights(), call.list_width, 0.0F, PartOf<float>(parcel, call.weights));
}

}  // namespace

ParcelSession::ParcelSession(FrontEnd& front_end, int first_slot, std::unique_ptr<Session> lane)
    : front_end_(front_end), first_slot_(first_slot), lane_(std::move(lane)) {
  if (lane_ == nullptr) return;
  lane_memory_ = lane_->ShareRegion();
  lane_bytes_ = lane_->region().size();
}

absl::Status ParcelSession::Run(const RemoteCall& call, uint64_t plan_number, std::byte* parcel) {
  return front_end_.InTurn([&] {
    return call.appends || call.attends ? Step(call, plan_number, parcel) : Copy(call, parcel);
  });
}

absl::Status ParcelSession::Copy(const RemoteCall& call, const std::byte* parcel) {
  v1::SessionRequest message;
  v1::CopyPagesRequest& request = *message.mutable_copy_pages();
  front_end_.Address(call, request);
  const std::span sources = PartOf<const int>(parcel, call.sources);
  const std::span targets = PartOf<const int>(parcel, call.targets);
  request.mutable_sources()->Add(sources.begin(), sources.end());
  request.mutable_targets()->Add(targets.begin(), targets.end());
  return front_end_.connection()->Call(message).status();
}

absl::Status ParcelSession::Step(const RemoteCall& call, uint64_t plan_number, std::byte* parcel) {
  if (plan_number == 0) return absl::InvalidArgumentError("the plan has not been filled");
  v1::StepPagesRequest request;
  std::optional<int> slot = plans_.Use(plan_number);
  if (!slot)
    slot = plans_.Add(plan_number, call, parcel + call.plan.offset, *request.mutable_plan());
  request.set_slot(first_slot_ + *slot);
  request.set_plan_number(plan_number);
  WINNOW_ASSIGN_OR_RETURN(v1::SessionResponse reply, Send(call, request, parcel));
  if (reply.step_pages().plan_is_unknown()) {
    *request.mutable_plan() = plans_.Whole(*slot);
    WINNOW_ASSIGN_OR_RETURN(reply, Send(call, request, parcel));
  }
  if (call.attends && !reply.step_pages().has_result()) {
    return absl::DataLossError("the server's reply has no result");
  }
  return Deliver(call, reply.step_pages().result(), parcel);
}

absl::StatusOr<v1::SessionResponse> ParcelSession::Send(const RemoteCall& call,
                                                        v1::StepPagesRequest request,
                                                        std::byte* parcel) {
  Call sent(front_end_.connection());
  v1::StepPagesRequest& step = *sent.request.mutable_step_pages() = std::move(request);
  front_end_.Address(call, step);
  step.set_layer(call.layer);
  step.set_return_lse(call.lse.bytes > 0);
  WINNOW_RETURN_IF_ERROR(EncodeOptions(call, parcel, *step.mutable_options()));

  const paged::PageSpec& spec = call.spec;
  std::array<TensorView, 3> views;
  auto add = [&, view = views.begin()](RemoteCall::Part part, int64_t heads, int64_t dim,
                                       v1::Tensor* tensor) mutable -> Bulk::Entry {
    *view = {parcel + part.offset, spec.dtype, {call.tokens, heads, dim}};
    Describe(*view, "", *tensor).IgnoreError();  // The library has checked it.
    return {view++, tensor, part.bytes, call.tokens};
  };
  Bulk& bulk = sent.bulk = {
      .output_bytes = call.output.bytes, .parcel = parcel, .output_offset = call.output.offset};
  if (call.attends) bulk.q = add(call.q, call.options.q_heads, spec.head_dim, step.mutable_q());
  if (call.appends) bulk.k = add(call.k, spec.kv_heads, spec.head_dim, step.mutable_k());
  if (call.appends && !spec.value_in_key) {
    bulk.v = add(call.v, spec.kv_heads, *spec.value_dim, step.mutable_v());
  }
  if (lane_ != nullptr) sent.own_session = &lane_;
  sent.Start();
  return sent.Take();
}

}  // namespace winnow::client
