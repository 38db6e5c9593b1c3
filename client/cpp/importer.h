#pragma once

#include <optional>

#include "tracker.h"
#include "winnow/client.h"
#include "winnow/v1/export.pb.h"

namespace winnow {

// Makes a sequence from an export's records. Unless it is finished, that is released at the end.
class Cache::Importer {
 public:
  // As in Cache::Place.
  struct Terms {
    std::optional<double> lease_seconds;
    int64_t reserve = 0;
    std::string avoid;
  };

  Importer(Cache cache, Terms terms) : cache_(std::move(cache)), terms_(std::move(terms)) {}
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;
  ~Importer();

  absl::Status Add(const v1::ExportRecord& record);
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
  int layer_ = -1;
  int64_t position_ = 0;
  uint64_t checksum_ = 0;
  bool ended_ = false;
  bool reachable_ = true;
};

}  // namespace winnow
