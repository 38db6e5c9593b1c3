// A block-sparse matrix as a file. docs/operators.md describes the format.
#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "files/safetensors.h"
#include "operators/operator_call.h"
#include "transport/convert.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

constexpr char kFormatKey[] = "winnow_block_matrix";
constexpr char kVersion[] = "1";

}  // namespace

absl::Status BlockMatrix::Save(const std::string& path) const {
  // One call, so that the positions are those of the values.
  client::OperatorCall call(server_, /*keep=*/false);
  v1::ReadMatrixRequest& request = *call->mutable_read_matrix();
  request.set_matrix(*handle_);
  request.set_index(true);
  request.set_values(true);
  WINNOW_ASSIGN_OR_RETURN(auto reply, call.Send());
  v1::ReadMatrixResponse& matrix = *reply.mutable_read_matrix();

  const std::array shape = {spec_.height, spec_.width};
  std::map<std::string, Tensor> tensors;
  tensors["shape"] = {
      DType::kInt64, {2}, std::string(reinterpret_cast<const char*>(shape.data()), sizeof shape)};
  tensors["positions"] = client::Take(*matrix.mutable_index()->mutable_positions());
  tensors["values"] = client::Take(*matrix.mutable_values());
  return client::SaveSafetensors(path, {{kFormatKey, kVersion}}, tensors);
}

absl::StatusOr<BlockMatrix> Operators::LoadMatrix(const std::string& path) const {
  WINNOW_ASSIGN_OR_RETURN(auto file, client::SafetensorsFile::Open(path));
  if (const std::string& version = file.metadata[kFormatKey]; version != kVersion) {
    return absl::InvalidArgumentError(
        absl::StrFormat(R"(in %s, the metadata's %s is "%s", and must be "%s")", path, kFormatKey,
                        absl::CEscape(version.substr(0, 16)), kVersion));
  }
  auto& entries = file.entries;
  if (const TensorView& sides = entries["shape"].view;
      sides.dtype != DType::kInt64 || sides.shape != Shape{2} ||
      entries["values"].view.shape.size() != 3 || !entries.contains("positions")) {
    return absl::InvalidArgumentError(
        path +
        " must have shape (int64 [2]), positions ([slots, 2]) and values ([slots, height, width])");
  }
  client::SizeCheck sizes(*server_->connection);
  WINNOW_RETURN_IF_ERROR(sizes.Add("positions", entries["positions"].view));
  WINNOW_RETURN_IF_ERROR(sizes.Add("values", entries["values"].view));
  WINNOW_ASSIGN_OR_RETURN(const Tensor shape, file.Read(entries["shape"]));
  WINNOW_ASSIGN_OR_RETURN(const Tensor positions, file.Read(entries["positions"]));
  WINNOW_ASSIGN_OR_RETURN(const Tensor values, file.Read(entries["values"]));
  return CreateMatrix({values.dtype, shape.as<int64_t>()[0], shape.as<int64_t>()[1],
                       values.shape[1], values.shape[2]},
                      {.positions = positions.view(), .values = values.view()});
}

}  // namespace winnow
