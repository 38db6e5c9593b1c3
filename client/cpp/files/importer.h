#pragma once

#include <optional>

#include "sequences/remote_sequence.h"
#include "winnow/client.h"
#include "winnow/v1/export.pb.h"

namespace winnow {

// Makes a sequence from an export's records. Unless it is finished, that is released at the end.
class Cache::Importer {
 public:
  struct Terms {
    std::optional<double> lease_seconds;
    Placement placement;
    std::span<const uint64_t> lineage;
  };

  Importer(Cache cache, Terms terms) : cache_(std::move(cache)), terms_(std::move(terms)) {}
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;
  ~Importer();

  absl::Status Add(const v1::ExportRecord& record);
  // After the header: the first tokens, which the server had in another sequence of that lineage.
  int64_t shared_tokens() const { return shared_tokens_; }
  // Once the server has confirmed every layer's length.
  absl::StatusOr<Sequence> Finish();

 private:
  absl::Status Begin(const v1::ExportHeader& header);
  absl::Status Append(const v1::ExportTokens& tokens);
  // Moves on to the next layer that lacks tokens, if this one has all of its own.
  void Advance();
  absl::Status AwaitAppend();
  // Such as "at token 64 of layer 2".
  std::string Where() const;

  Cache cache_;
  Terms terms_;
  v1::ExportHeader header_;
  std::optional<Sequence> sequence_;
  std::optional<AppendFuture> append_;
  int64_t shared_tokens_ = 0;
  int layer_ = -1;
  int64_t position_ = 0;
  uint64_t checksum_ = 0;
  bool ended_ = false;
};

}  // namespace winnow
