// Client's calls about pages that the caller numbers itself.
#include "nodes/fleet.h"
#include "transport/convert.h"
#include "winnow/client.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

class PagesOnServer final : public paged::RemotePages {
 public:
  PagesOnServer(std::shared_ptr<client::Server> server, const v1::AllocatePagesResponse& reply)
      : server_(std::move(server)),
        lease_(server_->front_end.Lease(reply.handle(), reply.lease_seconds())) {}

  paged::PageSession& host_session() const override { return server_->front_end.host_session(); }
  absl::StatusOr<paged::Relay*> RelayFor(int gpu, MakeRelay make) const override {
    return server_->front_end.RelayFor(gpu, make);
  }
  std::shared_ptr<void> lease() const override { return lease_; }

 private:
  std::shared_ptr<client::Server> server_;
  std::shared_ptr<void> lease_;
};

void EncodeSpec(const paged::PageSpec& spec, v1::PageSpec& out) {
  out.set_kv_heads(spec.kv_heads);
  out.set_head_dim(spec.head_dim);
  out.set_dtype(static_cast<v1::DType>(spec.dtype));
  if (spec.value_dim) out.set_value_dim(*spec.value_dim);
  out.set_value_in_key(spec.value_in_key);
  out.set_fp8(spec.fp8);
  if (spec.page_tokens) out.set_page_tokens(*spec.page_tokens);
  if (spec.block_size) out.set_block_size(*spec.block_size);
  out.set_representation(static_cast<v1::Representation>(spec.representation));
}

}  // namespace

absl::StatusOr<std::shared_ptr<paged::RemotePages>> Client::AllocatePages(
    const paged::PageSpec& spec, int64_t count,
    const std::optional<TensorView>& channel_scales) const {
  const std::shared_ptr<client::Server> server = fleet_->home();
  v1::SessionRequest call;
  v1::AllocatePagesRequest& request = *call.mutable_allocate_pages();
  request.set_front_end(server->front_end.name());
  EncodeSpec(spec, *request.mutable_spec());
  request.set_count(count);
  request.mutable_keep()->set_idempotency_key(RandomHex(client::kKeyDigits));
  if (channel_scales) {
    WINNOW_RETURN_IF_ERROR(
        client::Encode(*channel_scales, "channel_scales", *request.mutable_channel_scales()));
  }
  // They may need the room of pages that the caller is done with.
  WINNOW_RETURN_IF_ERROR(server->leases.AwaitDropped());
  WINNOW_ASSIGN_OR_RETURN(const v1::SessionResponse answer, server->connection->Call(call));

  const v1::AllocatePagesResponse& reply = answer.allocate_pages();
  auto pages = std::make_shared<PagesOnServer>(server, reply);
  pages->handle = reply.handle();
  pages->spec = spec;
  pages->spec.value_dim = reply.spec().value_dim();
  pages->spec.page_tokens = reply.spec().page_tokens();
  pages->spec.block_size = reply.spec().block_size();
  pages->count = count;
  pages->gpu_uuid = reply.gpu_uuid();
  return pages;
}

absl::Status Client::Check() const {
  WINNOW_RETURN_IF_ERROR(client::CheckNotForked());
  for (const auto& server : fleet_->known()) WINNOW_RETURN_IF_ERROR(server->front_end.Check());
  return absl::OkStatus();
}

}  // namespace winnow
