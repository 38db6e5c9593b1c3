#pragma once

#include "server/session_table.h"

namespace winnow {

// Makes a lane's memory, hands it over on the socket, and serves a session through it until either
// end closes that. An error means that it could not begin.
absl::Status ServeLane(Engine& engine, int socket, int64_t region_bytes, SessionTable::Place& place,
                       CallOptions caller);

}  // namespace winnow
