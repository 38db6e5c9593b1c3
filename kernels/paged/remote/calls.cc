#include "kernels/paged/remote/calls.h"

#include <atomic>

#include "kernels/paged/remote/relay.h"
#include "winnow/invalid.h"
#include "winnow/status_macros.h"

namespace winnow::paged::remote {
namespace {

constexpr int64_t kWord = 4;  // An int or a float.

absl::StatusOr<StreamRelay*> RelayOf(const RemotePages& pages, int gpu) {
  const auto make =
      [&](std::unique_ptr<PageSession> session) -> absl::StatusOr<std::unique_ptr<Relay>> {
    WINNOW_ASSIGN_OR_RETURN(std::unique_ptr<RelayDevice> device, OpenGpu(gpu));
    return StreamRelay::Create(std::move(device), std::move(session), pages.gpu_uuid);
  };
  WINNOW_ASSIGN_OR_RETURN(Relay * relay, pages.RelayFor(gpu, make));
  return static_cast<StreamRelay*>(relay);
}

RemoteCall CallOn(const RemotePages& pages) {
  RemoteCall call = {.spec = pages.spec};
  pages.handle.copy(call.handle.data(), call.handle.size() - 1);
  return call;
}

// Gives the piece the next place in the call's parcel.
Piece Place(Piece piece, RemoteCall::Part& part, RemoteCall& call) {
  piece.offset = call.parcel_bytes;
  part = {piece.offset, piece.bytes()};
  call.parcel_bytes = RoundUp(piece.offset + piece.bytes(), 128);
  return piece;
}

absl::Status Send(const RemotePages& pages, const Shipment& shipment, int device, void* stream) {
  if (device != kCpu) {
    WINNOW_ASSIGN_OR_RETURN(StreamRelay * relay, RelayOf(pages, device));
    return relay->Enqueue(shipment, pages.lease(), stream);
  }
  const auto parcel = std::make_unique_for_overwrite<std::byte[]>(shipment.call.parcel_bytes);
  shipment.inputs.Pack(parcel.get(), 0, 1);
  shipment.plan.Pack(parcel.get(), 0, 1);
  WINNOW_RETURN_IF_ERROR(
      pages.host_session().Run(shipment.call, shipment.plan_number(), parcel.get()));
  shipment.outputs.Unpack(parcel.get(), 0, 1);
  return absl::OkStatus();
}

}  // namespace

absl::Status Fill(const Plan::Impl& plan, const EngineBatch& batch, void* stream) {
  const PlanLayout layout(plan.options);
  const auto at = [](int64_t offset, Piece piece) {
    piece.offset = offset;
    return piece;
  };
  const Rows table = {reinterpret_cast<Address>(const_cast<int*>(batch.table)),
                      batch.table_stride * kWord};
  const Pieces pieces = {
      at(layout.lengths, Piece::Flat(batch.lengths, batch.sequences * kWord)),
      at(layout.query_starts, Piece::Flat(batch.query_starts, (batch.sequences + 1) * kWord)),
      at(layout.table, {table, batch.sequences, 1, batch.most_pages * kWord}),
      at(layout.prompts, Piece::Flat(batch.prompts, batch.sequences))};
  if (plan.pages.device != kCpu) {
    WINNOW_ASSIGN_OR_RETURN(StreamRelay * relay, RelayOf(*plan.pages.remote, plan.pages.device));
    return relay->device().Fill(pieces, plan.memory, stream);
  }
  static std::atomic<uint64_t> fillings = 0;
  *reinterpret_cast<uint64_t*>(plan.memory) = ++fillings;
  pieces.Pack(plan.memory, 0, 1);
  return absl::OkStatus();
}

absl::Status Step(const RemotePages& pages, const Plan::Impl& plan, const PagedBatch& batch,
                  bool appends, const Queries* queries, void* stream) {
  const Geometry& g = batch.geometry();
  const Operands& operands = batch.operands;
  Shipment shipment = {CallOn(pages)};
  RemoteCall& call = shipment.call;
  call.options = plan.options;
  call.appends = appends;
  call.attends = queries != nullptr;
  call.tokens = batch.rows;
  if (queries != nullptr) {
    if (plan.options.prefill && queries->listing() != Listing::kNone) {
      return Invalid("on a server, prefill goes with neither return_blocks nor return_tokens");
    }
    call.layer = queries->layer;
    call.scale = queries->scale;
    call.soft_cap = queries->soft_cap;
    call.listing = queries->listing();
    call.list_width = operands.lists.width;
  }

  const int heads = batch.q_heads();
  const auto rows = [&](Rows array, int count, int bytes, RemoteCall::Part& part) {
    return Place({array, array.data == nullptr ? 0 : batch.rows, count, bytes}, part, call);
  };
  const auto words = [&](const void* data, int64_t count, RemoteCall::Part& part) {
    return Place(Piece::Flat(data, count * kWord), part, call);
  };
  const int64_t entries = int64_t{batch.rows} * g.kv_heads * call.list_width;
  shipment.inputs = {rows(operands.k, g.kv_heads, g.key_bytes(), call.k),
                     rows(operands.v, g.kv_heads, g.value_bytes(), call.v),
                     rows(operands.q, heads, g.key_bytes(), call.q),
                     words(operands.sink_logits, heads, call.sink_logits)};
  shipment.plan =
      Place(Piece::Flat(plan.memory, RoundUp(PlanLayout(plan.options).end, 16)), call.plan, call);
  shipment.outputs = {rows(operands.output, heads, g.value_bytes(), call.output),
                      words(operands.lse, int64_t{batch.rows} * heads, call.lse),
                      words(operands.lists.indices, entries, call.entries),
                      words(operands.draws.weights, entries, call.weights)};
  return Send(pages, shipment, plan.pages.device, stream);
}

absl::Status Copy(const RemotePages& pages, const PageCopies& copies, int device, void* stream) {
  Shipment shipment = {CallOn(pages)};
  RemoteCall& call = shipment.call;
  const int64_t bytes = copies.count * kWord;
  shipment.inputs = {Place(Piece::Flat(copies.sources, bytes), call.sources, call),
                     Place(Piece::Flat(copies.targets, bytes), call.targets, call)};
  return Send(pages, shipment, device, stream);
}

}  // namespace winnow::paged::remote
