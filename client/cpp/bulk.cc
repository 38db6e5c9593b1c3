#include "bulk.h"

#include <algorithm>

#include "convert.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

int64_t Padded(int64_t bytes) { return (bytes + 127) / 128 * 128; }

char* At(std::span<std::byte> region, uint64_t offset) {
  return reinterpret_cast<char*>(region.data()) + offset;
}

absl::Status MoveIn(std::span<std::byte> region, v1::Tensor& tensor) {
  if (!tensor.has_offset()) return absl::OkStatus();
  WINNOW_ASSIGN_OR_RETURN(const uint64_t bytes, wire::ExpectedBytes(tensor, "output"));
  if (tensor.offset() > region.size() || bytes > region.size() - tensor.offset()) {
    return absl::DataLossError("the server's output lies outside the lane");
  }
  tensor.mutable_data()->assign(At(region, tensor.offset()), bytes);
  tensor.clear_offset();
  return absl::OkStatus();
}

int64_t RowsOf(const Bulk::Entry& entry) {
  return entry.bytes == 0 || entry.view->shape.empty() ? 0 : entry.view->shape[0];
}

int64_t RowsPerPart(const Bulk& bulk) {
  return kPartBytes / ((bulk.k.bytes + bulk.v.bytes) / RowsOf(bulk.k));
}

}  // namespace

size_t Bulk::Place(std::span<std::byte> region, v1::SessionRequest& request) const {
  int64_t total = output_bytes;
  for (const Entry& entry : entries()) total += Padded(entry.bytes);
  const bool fits = total <= std::ssize(region);
  int64_t offset = 0;
  for (const auto& [view, tensor, bytes] : entries()) {
    if (bytes == 0) continue;
    if (fits) {
      Gather(*view, At(region, offset));
      tensor->set_offset(std::exchange(offset, offset + Padded(bytes)));
    } else {
      Gather(*view, bytes, *tensor->mutable_data());
    }
  }
  if (fits && output_bytes > 0) request.set_output_offset(offset);
  return offset;
}

void Bulk::Reclaim(std::span<std::byte> region, v1::SessionRequest& request) const {
  for (const Entry& entry : entries()) {
    if (entry.tensor != nullptr) MoveIn(region, *entry.tensor).IgnoreError();
  }
  request.clear_output_offset();
}

// Tensors of the wrong shapes go whole, for the server to say what is wrong with them.
int64_t Bulk::parts() const {
  if (q.view != nullptr || std::cmp_less_equal(k.bytes + v.bytes, wire::kLargestWholeMessage)) {
    return 0;
  }
  const int64_t rows = RowsOf(k);
  if (rows == 0 || (v.view != nullptr && RowsOf(v) != rows) || RowsPerPart(*this) == 0) return 0;
  return (rows - 1) / RowsPerPart(*this) + 1;
}

absl::Status Bulk::SendParts(Session& session, const Patience& patience) const {
  const int64_t rows = RowsOf(k);
  v1::SessionRequest message;
  v1::Part& part = *message.mutable_part();
  for (int64_t first = 0; first < rows; first += part.tokens()) {
    WINNOW_RETURN_IF_ERROR(patience());
    part.set_tokens(std::min(RowsPerPart(*this), rows - first));
    WINNOW_ASSIGN_OR_RETURN(const size_t offset, session.PlacePart(patience));
    part.set_offset(offset);
    char* to = At(session.region(), offset);
    for (const Entry& entry : {k, v}) {
      if (entry.view != nullptr) to = Gather(SliceRows(*entry.view, first, part.tokens()), to);
    }
    WINNOW_RETURN_IF_ERROR(session.Send(message, to - At(session.region(), 0), patience));
  }
  return absl::OkStatus();
}

absl::Status TakeOutput(std::span<std::byte> region, v1::SessionResponse& response) {
  v1::Tensor* output = wire::OutputOf(response);
  if (output == nullptr) return absl::OkStatus();
  if (response.payload().empty()) return MoveIn(region, *output);
  output->set_data(std::move(*response.mutable_payload()));
  return absl::OkStatus();
}

}  // namespace winnow::client
