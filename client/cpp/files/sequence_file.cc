// An export as a file of length-delimited records.
#include <fcntl.h>

#include <cerrno>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "files/exporter.h"
#include "files/files.h"
#include "files/importer.h"
#include "google/protobuf/io/zero_copy_stream_impl.h"
#include "google/protobuf/util/delimited_message_util.h"
#include "sequences/batch.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

namespace io = google::protobuf::io;

constexpr int kFileBufferBytes = 256 << 10;
constexpr uint32_t kMaxRecordBytes = client::kSmallPartBytes + 1024;

// False at the end of the file. `bytes` is kept for its memory.
absl::StatusOr<bool> ReadRecord(io::FileInputStream& file, std::string& bytes,
                                v1::ExportRecord& record) {
  const int64_t offset = file.ByteCount();
  const auto fault = [&](const std::string& what) {
    if (file.GetErrno() != 0) return absl::ErrnoToStatus(file.GetErrno(), "cannot read it");
    return absl::InvalidArgumentError(absl::StrFormat(
        "it is damaged, or no saved sequence: the record at byte %d %s", offset, what));
  };
  io::CodedInputStream input(&file);
  uint32_t size = 0;
  if (!input.ReadVarint32(&size)) {
    if (input.CurrentPosition() == 0 && file.GetErrno() == 0) return false;
    return fault("is cut short");
  }
  if (size > kMaxRecordBytes) {
    return fault(absl::StrFormat("has %d bytes, and the limit is %d", size, kMaxRecordBytes));
  }
  bytes.resize(size);
  if (!input.ReadRaw(bytes.data(), static_cast<int>(size))) return fault("is cut short");
  if (!record.ParseFromString(bytes)) return fault("cannot be parsed");
  return true;
}

// A read-only fork, which stays as it is while the sequence goes on.
absl::StatusOr<std::pair<client::RemoteSequence::Pointer, v1::Sequence>> TakeSnapshot(
    const Sequence& sequence) {
  WINNOW_ASSIGN_OR_RETURN(const client::Batch batch, client::Batch::Of(sequence));
  WINNOW_RETURN_IF_ERROR(batch.CheckSubmittedWrites());
  v1::SessionRequest call;
  v1::ForkSequencesRequest& request = *call.mutable_fork_sequences();
  request.add_items()->set_sequence(batch[0]->handle());
  request.set_idempotency_key(RandomHex(client::kKeyDigits));
  request.set_read_only(true);
  WINNOW_ASSIGN_OR_RETURN(const v1::SessionResponse reply, batch.Call(call));
  const v1::Sequence& state = reply.fork_sequences().sequences(0);
  return std::pair(client::RemoteSequence::Track(batch[0]->server(), state), state);
}

}  // namespace

absl::Status Sequence::Save(const std::string& path) const {
  WINNOW_ASSIGN_OR_RETURN(const auto snapshot, TakeSnapshot(*this));
  const auto& [fork, state] = snapshot;
  const absl::Cleanup release = [&] { fork->Discard(); };
  WINNOW_ASSIGN_OR_RETURN(const Cache cache, Client(fork->server()).OpenCache(state.cache()));
  return client::WriteAtomically(path, [&](std::FILE* file) {
    io::FileOutputStream output(fileno(file), kFileBufferBytes);
    const auto write = [&](const v1::ExportRecord& record) {
      const bool written =
          google::protobuf::util::SerializeDelimitedToZeroCopyStream(record, &output) &&
          (!record.has_end() || output.Flush());
      return written ? absl::OkStatus()
                     : absl::ErrnoToStatus(output.GetErrno(), "cannot write " + path);
    };
    WINNOW_RETURN_IF_ERROR(write(client::ExportHeader(state, cache.spec())));
    return client::ExportTokens(*fork, state, cache.spec(), 0, write);
  });
}

absl::StatusOr<Sequence> Cache::LoadSequence(const std::string& path,
                                             std::optional<double> lease_seconds) const {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, "cannot read " + path);
  io::FileInputStream file(descriptor, kFileBufferBytes);
  file.SetCloseOnDelete(true);

  absl::StatusOr<Sequence> sequence = [&]() -> absl::StatusOr<Sequence> {
    Importer importer(*this, {lease_seconds});
    std::string bytes;
    v1::ExportRecord record;
    v1::ExportRecord next;
    // One record is read while the one before it is sent.
    const auto read = [&] { return ReadRecord(file, bytes, next); };
    for (auto reading = std::async(std::launch::deferred, read);;) {
      WINNOW_ASSIGN_OR_RETURN(const bool more, reading.get());
      if (!more) return importer.Finish();
      record.Swap(&next);
      reading = std::async(std::launch::async, read);
      WINNOW_RETURN_IF_ERROR(importer.Add(record));
    }
  }();
  if (sequence.ok()) return sequence;
  return absl::Status(sequence.status().code(),
                      absl::StrFormat("%s: %s", path, sequence.status().message()));
}

}  // namespace winnow
