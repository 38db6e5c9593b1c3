// Choosing nodes for new sequences.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "fleet.h"
#include "winnow/client.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

// No server takes a larger batch.
constexpr int64_t kMostAtOnce = 1 << 20;

struct Room {
  std::shared_ptr<client::Core> core;
  double total_bytes;
  double free_bytes;
  int64_t sequences;
  int64_t dealt = 0;
};

// Of the nodes that take new sequences.
absl::StatusOr<std::vector<Room>> Survey(client::Fleet& fleet, bool host,
                                         const std::string& avoid) {
  v1::SessionRequest call;
  call.mutable_get_status();
  WINNOW_ASSIGN_OR_RETURN(const auto answers, fleet.AskAny(call, client::Effort::kQuick));
  std::vector<Room> rooms;
  for (const auto& [core, reply] : answers) {
    const v1::GetStatusResponse& node = reply->get_status();
    if (node.draining() || core->connection.address() == avoid) continue;
    rooms.push_back({core, static_cast<double>(host ? node.host_total_bytes() : node.total_bytes()),
                     static_cast<double>(host ? node.host_free_bytes() : node.free_bytes()),
                     node.sequences()});
  }
  if (!rooms.empty()) return rooms;
  return absl::UnavailableError(
      absl::StrFormat("every %snode is draining or lost", avoid.empty() ? "" : "other "));
}

double UsualBytes(const std::vector<Room>& rooms) {
  double bytes = 0;
  int64_t sequences = 0;
  for (const Room& room : rooms) {
    bytes += room.total_bytes - room.free_bytes;
    sequences += room.sequences;
  }
  return bytes / static_cast<double>(std::max<int64_t>(sequences, 1));
}

// Each in turn goes where most is free, counting those before it at this size.
void Deal(std::vector<Room>& rooms, int64_t count, double bytes) {
  const auto roominess = [](const Room& room) {
    return std::pair(room.free_bytes, -room.sequences);
  };
  while (count-- > 0) {
    Room& room = *std::ranges::max_element(rooms, {}, roominess);
    room.free_bytes -= bytes;
    ++room.sequences;
    ++room.dealt;
  }
}

}  // namespace

absl::StatusOr<std::vector<Sequence>> Cache::Place(v1::CreateSequencesRequest request,
                                                   int64_t reserve,
                                                   const std::string& avoid) const {
  request.set_cache(name_);
  const int64_t count = request.count();
  if (fleet_->fixed() || count <= 0 || count > kMostAtOnce)
    return CreateAt(fleet_->home(), request, reserve);

  WINNOW_ASSIGN_OR_RETURN(std::vector<Room> rooms, Survey(*fleet_, spec_.host, avoid));
  const double bytes = reserve > 0
                           ? static_cast<double>(reserve) * static_cast<double>(token_bytes_)
                           : UsualBytes(rooms);
  Deal(rooms, count, bytes);
  std::vector<Sequence> sequences;
  while (std::ssize(sequences) < count) {
    const auto room = std::ranges::max_element(rooms, {}, &Room::dealt);
    request.set_count(std::exchange(room->dealt, 0));
    const absl::StatusOr<std::vector<Sequence>> made = CreateAt(room->core, request, reserve);
    if (made.ok()) {
      sequences.insert(sequences.end(), made->begin(), made->end());
      continue;
    }
    rooms.erase(room);
    if (rooms.empty() ||
        !(absl::IsUnavailable(made.status()) || absl::IsResourceExhausted(made.status()))) {
      Client(fleet_).Release(sequences).IgnoreError();
      return made.status();
    }
    Deal(rooms, request.count(), bytes);
  }
  return sequences;
}

absl::StatusOr<std::vector<Sequence>> Cache::CreateAt(const std::shared_ptr<client::Core>& core,
                                                      const v1::CreateSequencesRequest& request,
                                                      int64_t reserve) const {
  v1::SessionRequest call;
  *call.mutable_create_sequences() = request;
  call.mutable_create_sequences()->set_idempotency_key(RandomHex(client::kKeyDigits));
  absl::StatusOr<v1::SessionResponse> reply = core->connection.Call(call);
  if (absl::IsNotFound(reply.status()) && !fleet_->fixed()) {
    // The node has joined or restarted since the cache was declared.
    WINNOW_RETURN_IF_ERROR(Client(core).DeclareCache(name_, spec_).status());
    reply = core->connection.Call(call);
  }
  WINNOW_RETURN_IF_ERROR(reply.status());

  std::vector<Sequence> sequences;
  std::vector<Cut> reservations;
  for (const v1::Sequence& state : reply->create_sequences().sequences()) {
    sequences.push_back(Sequence(core, core->tracker.Track(state)));
    if (reserve != 0) reservations.push_back({sequences.back(), reserve});
  }
  absl::Status reserved = Client(core).Reserve(reservations);
  if (reserved.ok()) return sequences;
  Client(core).Release(sequences).IgnoreError();
  return reserved;
}

}  // namespace winnow
