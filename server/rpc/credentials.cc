#include "server/rpc/credentials.h"

#include <openssl/ssl.h>

#include "server/engine/requests/check.h"
#include "winnow/read_file.h"

namespace winnow {
namespace {

constexpr int kRereadSeconds = 1;

// gRPC would start with files of any content, and then fail every handshake.
absl::Status CheckTlsFiles(const RpcOptions& options) {
  WINNOW_RETURN_IF_ERROR(ReadSetting("tls_certificate", options.tls_certificate).status());
  WINNOW_RETURN_IF_ERROR(ReadSetting("tls_key", options.tls_key).status());
  WINNOW_RETURN_IF_ERROR(ReadSetting("tls_client_ca", options.tls_client_ca).status());
  if (options.tls_certificate.empty() || options.tls_key.empty()) {
    return Invalid("TLS needs both --tls_certificate and --tls_key");
  }
  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> tls(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX_set_default_passwd_cb(tls.get(), [](char*, int, int, void*) { return -1; });
  if (SSL_CTX_use_certificate_chain_file(tls.get(), options.tls_certificate.c_str()) == 1 &&
      SSL_CTX_use_PrivateKey_file(tls.get(), options.tls_key.c_str(), SSL_FILETYPE_PEM) == 1 &&
      SSL_CTX_check_private_key(tls.get()) == 1 &&
      (options.tls_client_ca.empty() ||
       SSL_CTX_load_verify_file(tls.get(), options.tls_client_ca.c_str()) == 1)) {
    return absl::OkStatus();
  }
  return Invalid("the TLS files must be PEM, with a key that fits the certificate");
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> MakeCredentials(
    const RpcOptions& options) {
  if (options.tls_certificate.empty() && options.tls_key.empty() && options.tls_client_ca.empty()) {
    return grpc::InsecureServerCredentials();
  }
  WINNOW_RETURN_IF_ERROR(CheckTlsFiles(options));
  grpc::experimental::TlsServerCredentialsOptions tls(
      std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
          options.tls_key, options.tls_certificate, options.tls_client_ca, kRereadSeconds));
  tls.watch_identity_key_cert_pairs();
  if (!options.tls_client_ca.empty()) {
    tls.watch_root_certs();
    tls.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(tls);
}

}  // namespace winnow
