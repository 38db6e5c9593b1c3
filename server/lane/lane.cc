#include "server/lane/lane.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>

#include "server/session.h"
#include "winnow/lane_end.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

// With these seals, a client cannot take pages away from under the server.
absl::StatusOr<wire::Descriptor> CreateMemory(int64_t bytes) {
  wire::Descriptor memory(memfd_create("winnow-lane", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (memory.get() < 0 || fallocate(memory.get(), 0, 0, bytes) != 0 ||
      fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create a lane's memory");
  }
  return memory;
}

class Stream final : public SessionStream {
 public:
  Stream(wire::LaneEnd& end, Address pinned, int64_t limit_bytes)
      : end_(end), pinned_(pinned), limit_bytes_(limit_bytes) {}

  bool Read(v1::SessionRequest& request) override {
    if (!open_) return false;
    const absl::Status status = end_.Receive(request, limit_bytes_, nullptr);
    if (!status.ok() && !absl::IsUnavailable(status)) {
      v1::SessionResponse reason;
      *reason.mutable_error() = wire::ToError(status);
      Write(reason);
    }
    return open_ = status.ok();
  }
  bool Write(v1::SessionResponse& response) override {
    return open_ = open_ && end_.Send(response, nullptr).ok();
  }
  Region region() override { return {end_.region(), pinned_, end_.region().size()}; }

 private:
  wire::LaneEnd& end_;
  Address pinned_;
  int64_t limit_bytes_;
  bool open_ = true;
};

}  // namespace

absl::Status ServeLane(Engine& engine, int socket, int64_t region_bytes, SessionTable::Place& place,
                       CallOptions caller) {
  WINNOW_ASSIGN_OR_RETURN(const wire::Descriptor memory,
                          CreateMemory(int64_t{lane::kRegionOffset} + region_bytes));
  WINNOW_ASSIGN_OR_RETURN(const auto end,
                          wire::LaneEnd::Map(wire::LaneEnd::Side::kServer, socket, memory.get()));
  WINNOW_ASSIGN_OR_RETURN(const Buffer pinned, engine.Pin(end->region()));
  wire::SendNote(socket, "lane", memory.get());

  Stream stream(*end, pinned.get(), engine.options().message_limit());
  caller.cancelled = [&] { return end->abandoned(); };
  ServeSession(engine, stream, place, std::move(caller));
  return absl::OkStatus();
}

}  // namespace winnow
