#include "server/rpc/health.h"

namespace winnow {

Health::Response Health::Answer(const Request& request) const {
  Response response;
  response.set_status(stopped_.HasBeenNotified() ? Response::NOT_SERVING : Response::SERVING);
  if (!request.service().empty()) response.set_status(Response::SERVICE_UNKNOWN);
  return response;
}

grpc::Status Health::Check(grpc::ServerContext* /*context*/, const Request* request,
                           Response* response) {
  *response = Answer(*request);
  if (request->service().empty()) return grpc::Status::OK;
  return {grpc::NOT_FOUND, "service must be empty: health is that of the whole server"};
}

grpc::Status Health::Watch(grpc::ServerContext* context, const Request* request,
                           grpc::ServerWriter<Response>* writer) {
  const Response first = Answer(*request);
  writer->Write(first);
  while (!context->IsCancelled() && !stopped_.WaitForNotificationWithTimeout(absl::Seconds(1))) {
  }
  if (const Response last = Answer(*request); last.status() != first.status()) writer->Write(last);
  return grpc::Status::OK;
}

}  // namespace winnow
