// Between the client's types and the protocol's messages.
#pragma once

#include <functional>
#include <numeric>
#include <optional>

#include "absl/status/statusor.h"
#include "winnow/types.h"
#include "winnow/v1/attention.pb.h"
#include "winnow/v1/cache.pb.h"

namespace winnow::client {

inline int64_t Product(std::span<const int64_t> sizes) {
  return std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

// `field` names the tensor in errors. The first leaves the data out, and returns its size.
absl::StatusOr<int64_t> Describe(const TensorView& view, const std::string& field, v1::Tensor& out);
absl::Status Encode(const TensorView& view, const std::string& field, v1::Tensor& out);
absl::Status Encode(const Selection& selection, v1::Selection& out);
// All but the positions.
absl::Status Encode(const AttentionOptions& options, v1::AttentionOptions& out);
void Encode(const CacheSpec& spec, v1::CacheSpec& out);

// For views that Describe() has accepted, and found not empty. The elements are copied in row-major
// order: to a place, or onto the end of a string that will have this many bytes.
void Gather(const TensorView& view, char* to);
void Gather(const TensorView& view, int64_t bytes, std::string& to);
TensorView SliceRows(TensorView view, int64_t first, int64_t count);

// These take the data out of the message.
Tensor Take(v1::Tensor& tensor);
std::optional<Tensor> TakeIfSet(v1::Tensor& tensor);
AttentionResult Take(v1::AttentionResult& result);

// Copies the data of a reply's tensor, which must fill `to`.
absl::Status Unpack(const v1::Tensor& tensor, absl::string_view field, std::span<std::byte> to);

CacheInfo Decode(const v1::Cache& cache);

}  // namespace winnow::client
