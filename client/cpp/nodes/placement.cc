// Choosing nodes for new sequences.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "nodes/fleet.h"
#include "sequences/remote_sequence.h"
#include "transport/convert.h"
#include "winnow/client.h"
#include "winnow/random.h"
#include "winnow/status_macros.h"

namespace winnow {
namespace {

// No server takes a larger batch.
constexpr int64_t kMostAtOnce = 1 << 20;

struct Room {
  std::shared_ptr<client::Server> server;
  double total_bytes;
  double free_bytes;
  int64_t sequences;
  int64_t common_tokens = 0;  // That a copy would share with a sequence there.
  int64_t dealt = 0;
};

// Of the nodes that take new sequences.
absl::StatusOr<std::vector<Room>> Survey(client::Fleet& fleet, bool host,
                                         const std::string& avoid) {
  v1::SessionRequest call;
  call.mutable_get_status();
  WINNOW_ASSIGN_OR_RETURN(const auto answers, fleet.AskAny(call, client::Effort::kQuick));
  std::vector<Room> rooms;
  for (const auto& [server, reply] : answers) {
    const v1::GetStatusResponse& node = reply->get_status();
    if (node.draining() || server->connection->address() == avoid) continue;
    rooms.push_back(
        {server, static_cast<double>(host ? node.host_total_bytes() : node.total_bytes()),
         static_cast<double>(host ? node.host_free_bytes() : node.free_bytes()), node.sequences()});
  }
  if (!rooms.empty()) return rooms;
  return absl::UnavailableError(
      absl::StrFormat("every %snode is draining or lost", avoid.empty() ? "" : "other "));
}

// A node without room for the rest of the copy has nothing to offer it.
void FindRelatives(client::Fleet& fleet, const v1::CreateSequencesRequest& request, int64_t length,
                   int64_t token_bytes, std::vector<Room>& rooms) {
  v1::SessionRequest call;
  call.mutable_describe_cache()->set_name(request.cache());
  *call.mutable_describe_cache()->mutable_lineage() = request.lineage();
  for (const auto& [server, reply] : fleet.AskAll(call, client::Effort::kQuick)) {
    const auto room = std::ranges::find(rooms, server, &Room::server);
    if (room == rooms.end() || !reply.ok()) continue;
    const int64_t common = reply->describe_cache().common_tokens();
    if (static_cast<double>((length - common) * token_bytes) <= room->free_bytes) {
      room->common_tokens = common;
    }
  }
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

// Each in turn goes where it shares most, or else where most is free, counting those before it at
// this size.
void Deal(std::vector<Room>& rooms, int64_t count, double bytes) {
  const auto roominess = [](const Room& room) {
    return std::tuple(room.common_tokens, room.free_bytes, -room.sequences);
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
                                                   const Placement& placement) const {
  const auto& [reserve, avoid, length] = placement;
  request.set_cache(name_);
  // A node may have joined or restarted since the cache was declared.
  client::Encode(spec_, *request.mutable_spec());
  request.set_server_run(server_run_);
  const int64_t count = request.count();
  if (fleet_->fixed() || count <= 0 || count > kMostAtOnce)
    return CreateAt(fleet_->home(), request, reserve);

  WINNOW_ASSIGN_OR_RETURN(std::vector<Room> rooms, Survey(*fleet_, spec_.host, avoid));
  if (!request.lineage().empty()) FindRelatives(*fleet_, request, length, token_bytes_, rooms);
  const double bytes = reserve > 0
                           ? static_cast<double>(reserve) * static_cast<double>(token_bytes_)
                           : UsualBytes(rooms);
  Deal(rooms, count, bytes);
  std::vector<Sequence> sequences;
  while (std::ssize(sequences) < count) {
    const auto room = std::ranges::max_element(rooms, {}, &Room::dealt);
    request.set_count(std::exchange(room->dealt, 0));
    const absl::StatusOr<std::vector<Sequence>> made = CreateAt(room->server, request, reserve);
    if (made.ok()) {
      sequences.insert(sequences.end(), made->begin(), made->end());
      continue;
    }
    rooms.erase(room);
    if (rooms.empty() ||
        !(absl::IsUnavailable(made.status()) || absl::IsResourceExhausted(made.status()))) {
      for (const Sequence& one : sequences) one.remote_->Discard();
      return made.status();
    }
    Deal(rooms, request.count(), bytes);
  }
  return sequences;
}

absl::StatusOr<std::vector<Sequence>> Cache::CreateAt(const std::shared_ptr<client::Server>& server,
                                                      const v1::CreateSequencesRequest& request,
                                                      int64_t reserve) const {
  v1::SessionRequest call;
  *call.mutable_create_sequences() = request;
  call.mutable_create_sequences()->set_idempotency_key(RandomHex(client::kKeyDigits));
  WINNOW_ASSIGN_OR_RETURN(const v1::SessionResponse reply, server->connection->Call(call));

  std::vector<Sequence> sequences;
  std::vector<Cut> reservations;
  for (const v1::Sequence& state : reply.create_sequences().sequences()) {
    sequences.push_back(Sequence(client::RemoteSequence::Track(server, state)));
    if (reserve != 0) reservations.push_back({sequences.back(), reserve});
  }
  absl::Status reserved = Client(server).Reserve(reservations);
  if (reserved.ok()) return sequences;
  for (const Sequence& one : sequences) one.remote_->Discard();
  return reserved;
}

}  // namespace winnow
