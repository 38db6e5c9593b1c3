#pragma once

#include "server/session_table.h"
#include "winnow/v1/session.pb.h"

namespace winnow {

// What refusals are counted under that come before a call has reached the engine.
inline constexpr char kSessionMethod[] = "Session";

// A session's messages, from whichever transport. Read() and Write() are false once it has ended.
class SessionStream {
 public:
  virtual ~SessionStream() = default;
  virtual bool Read(v1::SessionRequest& request) = 0;
  virtual bool Write(v1::SessionResponse& response) = 0;
  // As of the last message read.
  virtual Region region() = 0;
};

// Until the stream ends or the caller's token is revoked, the calling thread reads a call, runs it
// and writes its reply, with no hand-offs. `caller` is what all the calls have in common.
void ServeSession(Engine& engine, SessionStream& stream, SessionTable::Place& place,
                  CallOptions caller);

}  // namespace winnow
