#include "safetensors.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "files.h"
#include "google/protobuf/struct.pb.h"
#include "google/protobuf/util/json_util.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

using google::protobuf::Struct;
using google::protobuf::Value;

// In the order of DType.
constexpr std::array<absl::string_view, 7> kDTypes = {"F16", "BF16", "F32", "F64",
                                                      "I32", "I64",  "U8"};
constexpr char kMetadata[] = "__metadata__";

const Value& Member(const Value& object, const std::string& name) {
  const auto& fields = object.struct_value().fields();
  const auto found = fields.find(name);
  return found == fields.end() ? Value::default_instance() : found->second;
}

// Whatever is not a size becomes -1.
Shape Sizes(const Value& list) {
  Shape sizes;
  for (const Value& value : list.list_value().values()) {
    const double number = value.has_number_value() ? value.number_value() : -1;
    sizes.push_back(number >= 0 && number < 0x1p53 && number == std::floor(number) ? number : -1);
  }
  return sizes;
}

absl::StatusOr<Tensor> Parse(const Value& entry, absl::string_view data) {
  const std::string& dtype = Member(entry, "dtype").string_value();
  const auto* known = std::ranges::find(kDTypes, dtype);
  if (known == kDTypes.end()) {
    return absl::InvalidArgumentError(absl::StrFormat("has dtype \"%s\", and must have one of %s",
                                                      absl::CEscape(dtype.substr(0, 16)),
                                                      absl::StrJoin(kDTypes, ", ")));
  }
  Tensor tensor = {static_cast<DType>(known - kDTypes.begin() + 1), Sizes(Member(entry, "shape"))};
  const Shape ends = Sizes(Member(entry, "data_offsets"));
  double bytes = SizeOf(tensor.dtype);
  for (const int64_t size : tensor.shape) bytes *= size < 0 ? NAN : static_cast<double>(size);
  if (ends.size() != 2 || ends[0] < 0 || ends[1] > std::ssize(data) ||
      bytes != static_cast<double>(ends[1] - ends[0])) {
    return absl::InvalidArgumentError(
        absl::StrFormat("has shape [%s] and data_offsets [%s], which must agree and lie within the "
                        "%d bytes of data",
                        absl::StrJoin(tensor.shape, ", "), absl::StrJoin(ends, ", "), data.size()));
  }
  tensor.bytes = std::string(data.substr(ends[0], ends[1] - ends[0]));
  return tensor;
}

}  // namespace

absl::StatusOr<Safetensors> Safetensors::Load(const std::string& path) {
  WINNOW_ASSIGN_OR_RETURN(const std::string contents, ReadFile(path));
  uint64_t length = 0;
  const size_t start = contents.copy(reinterpret_cast<char*>(&length), sizeof length);
  Struct header;
  if (length == 0 || length > contents.size() - start ||
      !google::protobuf::util::JsonStringToMessage(contents.substr(start, length), &header).ok()) {
    return absl::InvalidArgumentError(path + " does not begin with a whole safetensors header");
  }
  Safetensors file;
  for (const auto& [name, entry] : header.fields()) {
    if (name == kMetadata) {
      for (const auto& [key, text] : entry.struct_value().fields()) {
        file.metadata[key] = text.string_value();
      }
    } else if (auto tensor = Parse(entry, absl::string_view(contents).substr(start + length));
               tensor.ok()) {
      file.tensors[name] = *std::move(tensor);
    } else {
      return absl::InvalidArgumentError(absl::StrFormat(
          "in %s, \"%s\" %s", path, absl::CEscape(name.substr(0, 64)), tensor.status().message()));
    }
  }
  return file;
}

absl::Status Safetensors::Save(const std::string& path) const {
  std::string header =
      absl::StrFormat(R"({"%s":{"%s"})", kMetadata,
                      absl::StrJoin(metadata, R"(",")", absl::PairFormatter(R"(":")")));
  for (size_t offset = 0; const auto& [name, tensor] : tensors) {
    absl::StrAppendFormat(&header, R"(,"%s":{"dtype":"%s","shape":[%s],"data_offsets":[%d,%d]})",
                          name, kDTypes[static_cast<int>(tensor.dtype) - 1],
                          absl::StrJoin(tensor.shape, ","), offset, offset + tensor.bytes.size());
    offset += tensor.bytes.size();
  }
  header += '}';
  header.append(-header.size() % 8, ' ');
  return WriteAtomically(path, [&](std::FILE* file) {
    const uint64_t length = header.size();
    std::fwrite(&length, sizeof length, 1, file);
    std::fwrite(header.data(), 1, length, file);
    for (const auto& [name, tensor] : tensors) {
      std::fwrite(tensor.bytes.data(), 1, tensor.bytes.size(), file);
    }
    return absl::OkStatus();
  });
}

}  // namespace winnow::client
