// An export as a file of length-delimited records.
#include <fcntl.h>

#include <cerrno>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "exporter.h"
#include "files.h"
#include "google/protobuf/io/zero_copy_stream_impl.h"
#include "google/protobuf/util/delimited_message_util.h"
#include "importer.h"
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

}  // namespace

absl::Status Sequence::Save(const std::string& path) const {
  // A fork stays as it is while this one goes on.
  WINNOW_ASSIGN_OR_RETURN(const Sequence fork, Fork());
  const absl::Cleanup release = [&] { fork.Release().IgnoreError(); };
  WINNOW_ASSIGN_OR_RETURN(const v1::Sequence state,
                          client::DescribeAt({fork.core_, fork.tracked_}));
  WINNOW_ASSIGN_OR_RETURN(const Cache cache, Client(fork.core_).OpenCache(state.cache()));
  return client::WriteAtomically(path, [&](std::FILE* file) {
    io::FileOutputStream output(fileno(file), kFileBufferBytes);
    return client::Export(fork.core_->connection, state, cache.spec(), [&](const auto& record) {
      const bool written =
          google::protobuf::util::SerializeDelimitedToZeroCopyStream(record, &output) &&
          (!record.has_end() || output.Flush());
      return written ? absl::OkStatus()
                     : absl::ErrnoToStatus(output.GetErrno(), "cannot write " + path);
    });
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
