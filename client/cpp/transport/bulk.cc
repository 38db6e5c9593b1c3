#include "transport/bulk.h"

#include <algorithm>
#include <thread>

#include "transport/convert.h"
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

int64_t RowBytes(const Bulk::Entry& entry) {
  return entry.bytes == 0 ? 0 : entry.bytes / entry.rows;
}

int64_t TokenBytes(const Bulk& bulk) { return RowBytes(bulk.k) + RowBytes(bulk.v); }

int64_t RowsPerPart(const Bulk& bulk, const Session& session) {
  return session.part_bytes() / TokenBytes(bulk);
}

// Lays out these rows of k, and then of v. One thread copies more slowly than the device reads, so
// a large part gets two.
void GatherPart(const Bulk& bulk, int64_t first, int64_t count, char* to) {
  const auto gather = [&](int64_t begin, int64_t end) {
    char* tensor = to;
    for (const Bulk::Entry& entry : {bulk.k, bulk.v}) {
      if (entry.bytes == 0 || begin == end) continue;
      Gather(SliceRows(*entry.view, first + begin, end - begin), tensor + begin * RowBytes(entry));
      tensor += count * RowBytes(entry);
    }
  };
  if (count * TokenBytes(bulk) <= kSmallPartBytes) return gather(0, count);
  const std::jthread helper(gather, count / 2, count);
  gather(0, count / 2);
}

}  // namespace

size_t Bulk::Place(std::span<std::byte> region, v1::SessionRequest& request) const {
  if (parcel != nullptr && parcel == region.data()) {
    for (const auto& [view, tensor, bytes, rows] : entries()) {
      if (bytes > 0) tensor->set_offset(static_cast<const std::byte*>(view->data) - parcel);
    }
    if (output_bytes > 0) request.set_output_offset(output_offset);
    return 0;
  }
  int64_t total = output_bytes;
  for (const Entry& entry : entries()) total += Padded(entry.bytes);
  const bool fits = total <= std::ssize(region);
  int64_t offset = 0;
  for (const auto& [view, tensor, bytes, rows] : entries()) {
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
bool Bulk::in_parts() const {
  return parcel == nullptr && q.view == nullptr &&
         std::cmp_greater(k.bytes + v.bytes, wire::kLargestWholeMessage) && k.rows > 0 &&
         (v.view == nullptr || v.rows == k.rows) && TokenBytes(*this) <= kSmallPartBytes;
}

int64_t Bulk::PartsOn(const Session& session) const {
  return in_parts() ? (k.rows - 1) / RowsPerPart(*this, session) + 1 : 0;
}

absl::Status Bulk::SendParts(Session& session, const Patience& patience) const {
  v1::SessionRequest message;
  v1::Part& part = *message.mutable_part();
  for (int64_t first = 0; first < k.rows; first += part.tokens()) {
    WINNOW_RETURN_IF_ERROR(patience());
    WINNOW_ASSIGN_OR_RETURN(const size_t offset, session.PlacePart(patience));
    part.set_offset(offset);
    part.set_tokens(std::min(RowsPerPart(*this, session), k.rows - first));
    GatherPart(*this, first, part.tokens(), At(session.region(), offset));
    const size_t used = offset + part.tokens() * TokenBytes(*this);
    WINNOW_RETURN_IF_ERROR(session.Send(message, used, patience));
  }
  return absl::OkStatus();
}

absl::Status Bulk::TakeOutput(std::span<std::byte> region, v1::SessionResponse& response) const {
  v1::Tensor* output = wire::OutputOf(response);
  if (output == nullptr) return absl::OkStatus();
  if (parcel != nullptr && parcel == region.data()) return absl::OkStatus();
  if (response.payload().empty()) {
    WINNOW_RETURN_IF_ERROR(MoveIn(region, *output));
  } else {
    output->set_data(std::move(*response.mutable_payload()));
  }
  if (parcel == nullptr) return absl::OkStatus();
  return Unpack(*output, "output", {parcel + output_offset, static_cast<size_t>(output_bytes)});
}

}  // namespace winnow::client
