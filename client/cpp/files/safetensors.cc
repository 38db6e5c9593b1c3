#include "files/safetensors.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "nlohmann/json.hpp"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

using Json = nlohmann::json;

// In the order of DType.
constexpr std::array<absl::string_view, 7> kDTypes = {"F16", "BF16", "F32", "F64",
                                                      "I32", "I64",  "U8"};
constexpr char kMetadata[] = "__metadata__";
constexpr uint64_t kMostHeaderBytes = 1 << 20;

// These three take a value of any type. What is not a size becomes -1.
const Json& Member(const Json& object, const char* name) {
  static const Json kMissing = Json::array();
  return object.contains(name) ? object[name] : kMissing;
}

std::string Text(const Json& value) { return value.is_string() ? value.get<std::string>() : ""; }

Shape Sizes(const Json& list) {
  if (!list.is_array()) return {-1};
  Shape sizes;
  for (const Json& value : list) {
    const double number = value.is_number() ? value.get<double>() : -1;
    sizes.push_back(number >= 0 && number < 0x1p53 && number == std::floor(number) ? number : -1);
  }
  return sizes;
}

// The file's data is these bytes of it.
absl::StatusOr<SafetensorsFile::Entry> Parse(const Json& entry, int64_t start, int64_t size) {
  const std::string dtype = Text(Member(entry, "dtype"));
  const auto* known = std::ranges::find(kDTypes, dtype);
  if (known == kDTypes.end()) {
    return absl::InvalidArgumentError(absl::StrFormat("has dtype \"%s\", and must have one of %s",
                                                      absl::CEscape(dtype.substr(0, 16)),
                                                      absl::StrJoin(kDTypes, ", ")));
  }
  const TensorView tensor = {.dtype = static_cast<DType>(known - kDTypes.begin() + 1),
                             .shape = Sizes(Member(entry, "shape"))};
  const Shape ends = Sizes(Member(entry, "data_offsets"));
  double bytes = SizeOf(tensor.dtype);
  for (const int64_t side : tensor.shape) bytes *= side < 0 ? NAN : static_cast<double>(side);
  if (ends.size() != 2 || ends[0] < 0 || ends[1] > size ||
      bytes != static_cast<double>(ends[1] - ends[0])) {
    return absl::InvalidArgumentError(
        absl::StrFormat("has shape [%s] and data_offsets [%s], which must agree and lie within the "
                        "%d bytes of data",
                        absl::StrJoin(tensor.shape, ", "), absl::StrJoin(ends, ", "), size));
  }
  return SafetensorsFile::Entry{tensor, start + ends[0], ends[1] - ends[0]};
}

}  // namespace

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const std::string& path) {
  SafetensorsFile file = {path, {std::fopen(path.c_str(), "rbe"), std::fclose}};
  std::FILE* stream = file.file.get();
  struct stat status = {};
  uint64_t length = 0;
  if (stream == nullptr || fstat(fileno(stream), &status) != 0 ||
      (std::fread(&length, sizeof length, 1, stream) != 1 && std::ferror(stream) != 0)) {
    return absl::ErrnoToStatus(errno, "cannot read " + path);
  }
  const auto start = static_cast<int64_t>(sizeof length + std::min(length, kMostHeaderBytes));
  std::string text(start - sizeof length, '\0');
  const bool whole =
      start <= status.st_size && std::fread(text.data(), 1, text.size(), stream) == length;
  const Json header = Json::parse(text, /*cb=*/nullptr, /*allow_exceptions=*/false);
  if (!whole || !header.is_object()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s does not begin with a whole safetensors header of at most %d bytes",
                        path, kMostHeaderBytes));
  }
  for (const auto& [name, entry] : header.items()) {
    if (name == kMetadata) {
      for (const auto& [key, value] : entry.items()) file.metadata[key] = Text(value);
    } else if (auto tensor = Parse(entry, start, status.st_size - start); tensor.ok()) {
      file.entries[name] = *std::move(tensor);
    } else {
      return absl::InvalidArgumentError(absl::StrFormat(
          "in %s, \"%s\" %s", path, absl::CEscape(name.substr(0, 64)), tensor.status().message()));
    }
  }
  return file;
}

absl::StatusOr<Tensor> SafetensorsFile::Read(const Entry& entry) const {
  Tensor tensor = {entry.view.dtype, entry.view.shape, std::string(entry.bytes, '\0')};
  errno = ENODATA;
  if (fseeko(file.get(), entry.offset, SEEK_SET) == 0 &&
      std::fread(tensor.bytes.data(), 1, entry.bytes, file.get()) == tensor.bytes.size()) {
    return tensor;
  }
  return absl::ErrnoToStatus(errno, "cannot read " + path);
}

absl::Status SaveSafetensors(const std::string& path, const Metadata& metadata,
                             const std::map<std::string, Tensor>& tensors) {
  Json fields = {{kMetadata, metadata}};
  for (size_t offset = 0; const auto& [name, tensor] : tensors) {
    fields[name] = {{"dtype", std::string(kDTypes[static_cast<int>(tensor.dtype) - 1])},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, offset + tensor.bytes.size()}}};
    offset += tensor.bytes.size();
  }
  std::string header = fields.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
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
