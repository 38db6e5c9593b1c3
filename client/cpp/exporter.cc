#include "exporter.h"

#include <cstdlib>
#include <deque>
#include <future>

#include "records.h"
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

v1::ExportRecord HeaderOf(const v1::Sequence& state, const CacheSpec& spec) {
  v1::ExportRecord record;
  v1::ExportHeader& header = *record.mutable_header();
  header.set_version(kExportVersion);
  *header.mutable_spec() = ExportedSpec(spec);
  *header.mutable_lengths() = state.lengths();
  *header.mutable_starts() = state.starts();
  header.mutable_starts()->Resize(state.lengths_size(), 0);
  return record;
}

}  // namespace

absl::StatusOr<v1::Sequence> DescribeAt(const Location& location) {
  v1::SessionRequest call;
  call.mutable_describe_sequences()->add_sequences(location.tracked->handle());
  WINNOW_ASSIGN_OR_RETURN(const auto reply, location.core->connection.Call(call));
  return reply.describe_sequences().sequences(0);
}

absl::Status Export(Connection& connection, const v1::Sequence& state, const CacheSpec& spec,
                    absl::FunctionRef<absl::Status(const v1::ExportRecord&)> take) {
  const v1::ExportRecord header = HeaderOf(state, spec);
  WINNOW_RETURN_IF_ERROR(take(header));

  KeepFreedMemory();
  std::deque<Errand> reads;
  v1::ExportRecord record;
  // Passing a chunk on takes as long as receiving the next.
  auto taken = std::async(std::launch::deferred, absl::OkStatus);
  const auto finish_oldest = [&]() -> absl::Status {
    WINNOW_ASSIGN_OR_RETURN(auto reply, reads.front().call.Finish());
    WINNOW_RETURN_IF_ERROR(taken.get());
    v1::ExportTokens& tokens = *record.mutable_tokens();
    tokens.set_layer(reads.front().request.read_sequence().layer());
    tokens.set_position(reads.front().request.read_sequence().start());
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
    for (int64_t start = header.header().starts(layer); start < state.lengths(layer);
         start += chunk) {
      if (reads.size() == kReadsInFlight) WINNOW_RETURN_IF_ERROR(finish_oldest());
      v1::SessionRequest call;
      v1::ReadSequenceRequest& read = *call.mutable_read_sequence();
      read.set_sequence(state.handle());
      read.set_layer(layer);
      read.set_start(start);
      read.set_stop(std::min(start + chunk, state.lengths(layer)));
      reads.emplace_back(connection, std::move(call));
    }
  }
  while (!reads.empty()) WINNOW_RETURN_IF_ERROR(finish_oldest());
  WINNOW_RETURN_IF_ERROR(taken.get());
  record.mutable_end();
  return take(record);
}

}  // namespace winnow::client
