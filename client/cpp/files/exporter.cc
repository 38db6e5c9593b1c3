#include "files/exporter.h"

#include <cstdlib>
#include <deque>
#include <future>

#include "files/records.h"
#include "winnow/status_macros.h"

namespace winnow::client {
namespace {

// The server reads ahead while the client handles a chunk.
constexpr size_t kReadsInFlight = 4;

// glibc gives memory back to the system once twice the largest block that was ever freed is idle.
// With blocks of a chunk's size, that would fault in new pages for every chunk, at a third of the
// speed. So free a larger one.
void KeepFreedMemory() {
  void* volatile block = std::malloc(30 << 20);
  std::free(block);
}

struct ChunkRead {
  ChunkRead(const RemoteSequence& sequence, const v1::SessionRequest& request)
      : layer(request.read_sequence().layer()),
        position(request.read_sequence().start()),
        call(sequence.server()->connection, request, Effort::kFull) {}

  int64_t layer;
  int64_t position;
  Call call;
};

}  // namespace

v1::ExportRecord ExportHeader(const v1::Sequence& state, const CacheSpec& spec) {
  v1::ExportRecord record;
  v1::ExportHeader& header = *record.mutable_header();
  header.set_version(kExportVersion);
  *header.mutable_spec() = ExportedSpec(spec);
  *header.mutable_lengths() = state.lengths();
  *header.mutable_starts() = state.starts();
  header.mutable_starts()->Resize(state.lengths_size(), 0);
  return record;
}

absl::StatusOr<v1::Sequence> DescribeForExport(const RemoteSequence& sequence) {
  v1::SessionRequest call;
  call.mutable_describe_sequences()->add_sequences(sequence.handle());
  call.mutable_describe_sequences()->set_return_lineage(true);
  WINNOW_ASSIGN_OR_RETURN(const auto reply, sequence.server()->connection->Call(call));
  return reply.describe_sequences().sequences(0);
}

absl::Status ExportTokens(const RemoteSequence& sequence, const v1::Sequence& state,
                          const CacheSpec& spec, int64_t skipped,
                          absl::FunctionRef<absl::Status(const v1::ExportRecord&)> take) {
  KeepFreedMemory();
  std::deque<ChunkRead> reads;
  v1::ExportRecord record;
  // Passing a chunk on takes as long as receiving the next.
  auto taken = std::async(std::launch::deferred, absl::OkStatus);
  const auto finish_oldest = [&]() -> absl::Status {
    WINNOW_ASSIGN_OR_RETURN(auto reply, reads.front().call.Take());
    WINNOW_RETURN_IF_ERROR(taken.get());
    v1::ExportTokens& tokens = *record.mutable_tokens();
    tokens.set_layer(reads.front().layer);
    tokens.set_position(reads.front().position);
    tokens.mutable_k()->swap(*reply.mutable_read_sequence()->mutable_k()->mutable_data());
    tokens.mutable_v()->swap(*reply.mutable_read_sequence()->mutable_v()->mutable_data());
    reads.pop_front();
    taken = std::async(std::launch::async, [&] {
      tokens.set_checksum(Checksum(tokens, tokens.checksum()));
      return take(record);
    });
    return absl::OkStatus();
  };

  const TokenSize bytes(spec);
  const int64_t chunk = kSmallPartBytes / (bytes.k + bytes.v);
  for (int layer = 0; layer < state.lengths_size(); ++layer) {
    const int64_t first = state.starts().empty() ? skipped : state.starts(layer);
    for (int64_t start = first; start < state.lengths(layer); start += chunk) {
      if (reads.size() == kReadsInFlight) WINNOW_RETURN_IF_ERROR(finish_oldest());
      v1::SessionRequest call;
      v1::ReadSequenceRequest& read = *call.mutable_read_sequence();
      read.set_sequence(state.handle());
      read.set_layer(layer);
      read.set_start(start);
      read.set_stop(std::min(start + chunk, state.lengths(layer)));
      reads.emplace_back(sequence, call);
    }
  }
  while (!reads.empty()) WINNOW_RETURN_IF_ERROR(finish_oldest());
  WINNOW_RETURN_IF_ERROR(taken.get());
  record.mutable_end();
  return take(record);
}

}  // namespace winnow::client
