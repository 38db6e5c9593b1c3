#include "server/rpc/health.h"

namespace winnow {

Health::Response Health::Answer(const Request& request) const {
  const bool readiness = request.service().empty();
  const bool serving =
      !stopped_.HasBeenNotified() && (readiness ? engine_.readiness() : engine_.health()).ok();
  Response response;
  response.set_status(serving ? Response::SERVING : Response::NOT_SERVING);
  if (!readiness && request.service() != "liveness") response.set_status(Response::SERVICE_UNKNOWN);
  return response;
}

grpc::Status Health::Check(grpc::ServerContext* /*context*/, const Request* request,
                           Response* response) {
  *response = Answer(*request);
  if (response->status() != Response::SERVICE_UNKNOWN) return grpc::Status::OK;
  return {grpc::NOT_FOUND, "service must be empty, or liveness"};
}

grpc::Status Health::Watch(grpc::ServerContext* context, const Request* request,
                           grpc::ServerWriter<Response>* writer) {
  Response told;
  for (bool stopped = false; !context->IsCancelled();
       stopped = stopped_.WaitForNotificationWithTimeout(absl::Milliseconds(100))) {
    if (const Response now = Answer(*request); now.status() != told.status())
      writer->Write(told = now);
    if (stopped) break;
  }
  return grpc::Status::OK;
}

}  // namespace winnow
