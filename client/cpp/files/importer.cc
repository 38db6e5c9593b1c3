#include "files/importer.h"

#include "absl/strings/str_format.h"
#include "files/records.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

template <typename... Args>
absl::Status Damaged(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError("the sequence is damaged: " + absl::StrFormat(format, args...));
}

}  // namespace

Cache::Importer::~Importer() {
  AwaitAppend().IgnoreError();
  if (sequence_) sequence_->remote_->Discard();
}

absl::Status Cache::Importer::Add(const v1::ExportRecord& record) {
  if (ended_) return Damaged("more follows its end marker");
  if (!sequence_) {
    return record.has_header() ? Begin(record.header()) : Damaged("it begins with no header");
  }
  if (record.has_tokens()) return Append(record.tokens());
  if (!record.has_end()) return Damaged("%s, a record is neither tokens nor the end", Where());
  ended_ = true;
  return layer_ == header_.lengths_size() ? AwaitAppend() : Damaged("its end is %s", Where());
}

absl::Status Cache::Importer::Begin(const v1::ExportHeader& header) {
  if (header.version() != client::kExportVersion) {
    return absl::InvalidArgumentError(absl::StrFormat("the format's version is %d, and must be %d",
                                                      header.version(), client::kExportVersion));
  }
  if (const std::string difference =
          wire::Difference(header.spec(), client::ExportedSpec(cache_.spec()));
      !difference.empty()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the cache does not match the one that the sequence came from (%s)", difference));
  }
  if (const int64_t layers = cache_.spec().layers;
      header.starts_size() != layers || header.lengths_size() != layers) {
    return Damaged("its header has %d starts and %d lengths, and must have %d of each",
                   header.starts_size(), header.lengths_size(), layers);
  }
  v1::CreateSequencesRequest request;
  request.set_count(1);
  *request.mutable_starts() = header.starts();
  request.mutable_lineage()->Assign(terms_.lineage.begin(), terms_.lineage.end());
  if (terms_.lease_seconds) request.set_lease_seconds(*terms_.lease_seconds);
  WINNOW_ASSIGN_OR_RETURN(const auto made, cache_.Place(request, terms_.placement));
  sequence_ = made.front();
  if (!terms_.lineage.empty()) shared_tokens_ = sequence_->remote_->Position(0);
  header_ = header;
  Advance();
  return absl::OkStatus();
}

absl::Status Cache::Importer::Append(const v1::ExportTokens& tokens) {
  if (layer_ == header_.lengths_size() || tokens.layer() != layer_ ||
      tokens.position() != position_) {
    return Damaged("%s, a chunk is for token %d of layer %d", Where(), tokens.position(),
                   tokens.layer());
  }
  const CacheSpec& spec = cache_.spec();
  const client::TokenSize bytes(spec);
  const int64_t count = std::ssize(tokens.k()) / bytes.k;
  if (std::ssize(tokens.k()) != count * bytes.k || std::ssize(tokens.v()) != count * bytes.v ||
      position_ + count > header_.lengths(layer_)) {
    return Damaged("%s, a chunk has %d bytes of k and %d of v, which are not tokens of that layer",
                   Where(), tokens.k().size(), tokens.v().size());
  }
  checksum_ = client::Checksum(tokens, checksum_);
  if (checksum_ != tokens.checksum()) return Damaged("%s, a chunk fails its checksum", Where());

  std::optional<TensorView> v;
  if (!spec.value_in_key)
    v = {tokens.v().data(), spec.dtype, {count, spec.kv_heads, *spec.value_dim}};
  const Item item = {*sequence_, layer_, count};
  WINNOW_RETURN_IF_ERROR(AwaitAppend());
  append_ = cache_.AppendAsync(
      {&item, 1}, {tokens.k().data(), spec.dtype, {count, spec.kv_heads, spec.head_dim}}, v);
  position_ += count;
  Advance();
  return absl::OkStatus();
}

void Cache::Importer::Advance() {
  while (layer_ < 0 || position_ == header_.lengths(layer_)) {
    if (++layer_ == header_.lengths_size()) return;
    position_ = std::max(header_.starts(layer_), shared_tokens_);
  }
}

absl::Status Cache::Importer::AwaitAppend() {
  return append_ ? std::exchange(append_, {})->Get() : absl::OkStatus();
}

std::string Cache::Importer::Where() const {
  if (layer_ == header_.lengths_size()) return "after its last token";
  return absl::StrFormat("at token %d of layer %d", position_, layer_);
}

absl::StatusOr<Sequence> Cache::Importer::Finish() {
  if (!sequence_) return Damaged("it is empty");
  if (!ended_) return Damaged("it breaks off %s", Where());
  WINNOW_ASSIGN_OR_RETURN(const SequenceInfo info, sequence_->Describe());
  if (!std::ranges::equal(info.lengths, header_.lengths())) {
    return absl::InternalError("the server has other lengths than it was sent");
  }
  return *std::exchange(sequence_, {});
}

}  // namespace winnow
