#include "server/rpc/stream.h"

#include "winnow/status_macros.h"

namespace winnow {

bool GrpcStream::Accept(Service& service) {
  Poller::Event opened;
  context_.AsyncNotifyWhenDone(&ended_);
  service.RequestSession(&context_, &frames_, poller_.queue(), poller_.queue(), &opened);
  return poller_.Drive(opened);
}

void GrpcStream::Serve(Gate& gate) {
  const absl::Status status = ServeCalls(gate);
  Poller::Event finished;
  frames_.Finish({static_cast<grpc::StatusCode>(status.code()), std::string(status.message())},
                 &finished);
  poller_.Await(finished);
  poller_.Await(ended_);
}

absl::Status GrpcStream::ServeCalls(Gate& gate) {
  WINNOW_ASSIGN_OR_RETURN(Gate::Stream admitted, gate.AdmitStream(context_));
  auto& [caller, place] = admitted;
  place->Occupy([this] { context_.TryCancel(); });
  caller.cancelled = [this] { return ended_.over.HasBeenNotified(); };
  ServeSession(engine_, *this, *place, caller);
  if (caller.revoked == nullptr || !*caller.revoked) return absl::OkStatus();
  return absl::UnavailableError("the session's token has been revoked or changed");
}

void GrpcStream::Cancel() {
  context_.TryCancel();
  poller_.Drive(ended_);
}

bool GrpcStream::Read(v1::SessionRequest& request) {
  grpc::ByteBuffer frame;
  Poller::Event read;
  frames_.Read(&frame, &read);
  filled_ = 0;
  const auto fill = [this](size_t bytes) {
    filled_ = bytes;
    return Memory();
  };
  if (!poller_.Await(read) || !wire::Unframe(frame, request, fill)) return false;
  if (request.has_output_offset()) Memory();
  return true;
}

bool GrpcStream::Write(v1::SessionResponse& response) {
  grpc::Slice payload;
  if (const v1::Tensor* output = wire::OutputOf(response); output && output->has_offset()) {
    payload = grpc::Slice(Memory() + output->offset(), *wire::ExpectedBytes(*output, "output"));
  }
  Poller::Event written;
  frames_.Write(wire::Frame(response, payload), &written);
  return poller_.Await(written);
}

Region GrpcStream::region() {
  return memory_ == nullptr ? Region() : Region{memory_->bytes, pinned_.get(), filled_};
}

std::byte* GrpcStream::Memory() {
  if (memory_ == nullptr) {
    memory_ = std::make_unique<Pages>();
    pinned_ = engine_.Pin(memory_->bytes).value_or(nullptr);
  }
  return memory_->bytes.data();
}

}  // namespace winnow
