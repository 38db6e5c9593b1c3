#include "server/engine/operators/caller.h"

#include "server/engine/operators/program.h"

namespace winnow::ops {

absl::StatusOr<std::shared_ptr<Stored>> UseStored(const State& state, const Tenant& tenant,
                                                  absl::string_view handle,
                                                  const std::string& field) {
  if (auto stored = tenant.Use<Stored>(handle, state.options.now())) return stored;
  return absl::NotFoundError(absl::StrCat(field, " is lost: ", tenant.handles.ExplainLoss(handle)));
}

absl::StatusOr<Found<StoredInfo>> Caller::FindAny(absl::string_view handle,
                                                  const std::string& field) {
  Found<StoredInfo> found;
  WINNOW_RETURN_IF_ERROR(
      Run(std::make_unique<ImmediateJob>([&](State& state, Tenant& tenant) -> absl::Status {
        WINNOW_ASSIGN_OR_RETURN(const auto stored, UseStored(state, tenant, handle, field));
        found = {.lease = stored->lease, .about = stored->about, .version = stored->version};
        return absl::OkStatus();
      })));
  return found;
}

absl::Status Caller::Fetch(const InputTensor& tensor, const std::string& field, Output& out) {
  Program program(*this);
  program.Return(program.In(tensor, field), out, field, DTypeOf(tensor), ShapeOf(tensor));
  return program.Run();
}

absl::StatusOr<InputTensor> Caller::OnHost(const InputTensor& tensor, const std::string& field) {
  WINNOW_RETURN_IF_ERROR(CheckOperand(tensor, field));
  if (tensor.handle.empty()) return tensor;
  WINNOW_RETURN_IF_ERROR(Fetch(tensor, field, fetched_.emplace_back()));
  return AsInput(fetched_.back().tensor);
}

absl::StatusOr<Indices> Caller::ReadIndices(const InputTensor& tensor, const std::string& field,
                                            const Shape& shape, absl::string_view meaning) {
  WINNOW_ASSIGN_OR_RETURN(const InputTensor on_host, OnHost(tensor, field));
  WINNOW_RETURN_IF_ERROR(CheckIndices(on_host, field));
  WINNOW_RETURN_IF_ERROR(CheckShape(tensor, field, shape, meaning));
  return Indices(on_host);
}

absl::StatusOr<std::vector<uint8_t>> Caller::ReadFlags(const InputTensor& tensor,
                                                       const std::string& field) {
  WINNOW_ASSIGN_OR_RETURN(const InputTensor on_host, OnHost(tensor, field));
  const absl::string_view data = on_host.data;
  const int size = SizeOf(DTypeOf(tensor));
  // The sign of a floating-point zero does not count.
  const uint64_t significant = ~(uint64_t{IsFloat(DTypeOf(tensor))} << (8 * size - 1));
  WINNOW_RETURN_IF_ERROR(memory().Add(std::ssize(data) / size));
  std::vector<uint8_t> flags(data.size() / size);
  for (size_t i = 0; i < flags.size(); ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, &data[i * size], size);
    flags[i] = (bits & significant) != 0;
  }
  return flags;
}

absl::Status Caller::CheckRoom(absl::string_view what, int64_t bytes) const {
  if (bytes <= options().memory_bytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("%s would take %d bytes, and the pool's size is %d (--memory)", what, bytes,
                      options().memory_bytes));
}

absl::Status Caller::TakeRoom(absl::string_view what, int64_t bytes) const {
  WINNOW_RETURN_IF_ERROR(CheckRoom(what, bytes));
  return memory().Add(bytes);
}

}  // namespace winnow::ops
