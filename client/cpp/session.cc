#include "session.h"

#include <limits>

namespace winnow::client {
namespace {

constexpr std::chrono::milliseconds kCheckEvery(25);

}  // namespace

Session::Session(v1::SessionService::Stub& stub)
    : stream_(stub.PrepareAsyncSession(&context_, &queue_)) {}

Session::~Session() {
  if (started_ && !ended_) End().IgnoreError();
  queue_.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_.Next(&tag, &ok);) {
  }
}

absl::Status Session::Call(const v1::SessionRequest& request, const wire::OutgoingChunks& chunks,
                           v1::SessionResponse& response, const Patience& patience) {
  next_check_ = std::chrono::steady_clock::now() + kCheckEvery;
  if (!std::exchange(started_, true)) {
    stream_->StartCall(this);
    if (!Await(patience)) return End();
  }
  return Send(request, chunks, patience) && Receive(response, patience) ? absl::OkStatus() : End();
}

bool Session::Await(const Patience& patience) {
  void* tag = nullptr;
  bool ok = false;
  for (bool done = false; !done;) {
    done = queue_.AsyncNext(&tag, &ok, std::chrono::system_clock::now() + kCheckEvery) ==
           grpc::CompletionQueue::GOT_EVENT;
    // By the clock, since a long transfer is made of short waits.
    if (const auto now = std::chrono::steady_clock::now(); now >= next_check_ && abandoned_.ok()) {
      next_check_ = now + kCheckEvery;
      abandoned_ = patience();
      if (!abandoned_.ok()) context_.TryCancel();
    }
  }
  return ok && abandoned_.ok();
}

bool Session::Send(const v1::SessionRequest& request, const wire::OutgoingChunks& chunks,
                   const Patience& patience) {
  stream_->Write(request, this);
  if (!Await(patience)) return false;
  v1::SessionRequest next;
  for (size_t i = 0; i < chunks.size(); ++i) {
    chunks.Fill(i, *next.mutable_chunk());
    stream_->Write(next, this);
    if (!Await(patience)) return false;
  }
  return true;
}

bool Session::Receive(v1::SessionResponse& response, const Patience& patience) {
  stream_->Read(&response, this);
  if (!Await(patience)) return false;
  v1::SessionResponse next;
  for (uint64_t i = 0; i < response.chunks(); ++i) {
    stream_->Read(&next, this);
    if (!Await(patience)) return false;
    abandoned_ =
        wire::AttachChunk(next.chunk(), response, std::numeric_limits<int64_t>::max()).status();
    if (!abandoned_.ok()) return false;
  }
  return true;
}

absl::Status Session::End() {
  ended_ = true;
  // This changes nothing for a stream that has already failed, which keeps its own status.
  context_.TryCancel();
  grpc::Status status;
  stream_->Finish(&status, this);
  void* tag = nullptr;
  bool ok = false;
  queue_.Next(&tag, &ok);
  if (!abandoned_.ok()) return abandoned_;

  switch (status.error_code()) {
    case grpc::RESOURCE_EXHAUSTED:
    case grpc::UNIMPLEMENTED:
      return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
    default:
      return absl::UnavailableError(status.error_message());
  }
}

}  // namespace winnow::client
