// The client's options and results. proto/winnow/v1 has each field's limits and defaults.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "winnow/admin.h"
#include "winnow/representation.h"
#include "winnow/results.h"
#include "winnow/selection.h"
#include "winnow/tensor.h"

namespace winnow {

// Paths of PEM files, each of which may be empty.
struct Tls {
  // The roots that the server's certificate must come from. The default is the system's.
  std::string ca;
  // The client's own, for mutual TLS.
  std::string certificate;
  std::string key;
  // The name that the server's certificate must have. The default is the address's host.
  std::string server_name;
};

struct ClientOptions {
  // The longest that a call may take.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
  // How long a call keeps trying while the server cannot be reached. Every call is safe to retry.
  std::chrono::duration<double> retry_for = std::chrono::seconds(5);
  // If set, a thread that waits for a reply calls this now and then. True cancels its call.
  std::function<bool()> interrupted;
  // Calls go through memory that is shared with the server, which must be on this host.
  bool shared_memory = false;
  // An asynchronous call first waits for the oldest if this many are in flight.
  int max_in_flight = 4;
  // A server that stays silent this long, although it is pinged, cannot be reached.
  std::chrono::duration<double> keepalive = std::chrono::seconds(10);
  // For a server with --tokens.
  std::string token;
  std::optional<Tls> tls;
};

struct CacheSpec {
  using Representation = winnow::Representation;

  int64_t layers = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  DType dtype = DType::kBFloat16;
  std::optional<int64_t> value_dim;
  std::optional<int64_t> block_size;
  Representation representation = Representation::kSketch;
  // MLA: the value is the key's first value_dim channels, so there is no v.
  bool value_in_key = false;
  std::optional<int64_t> window;
  std::optional<int64_t> rollback;
  // Store keys and values as 8-bit floats. Tensors still travel in `dtype`.
  bool fp8 = false;
  // Keep keys and values in host memory, and this many tokens of each layer on the device.
  bool host = false;
  std::optional<int64_t> hot_tokens;
  // float32 [layers, kv_heads, head_dim]. A cache of sketches that has none learns its own.
  std::optional<Tensor> channel_scales;
};

struct CacheInfo {
  std::string name;
  CacheSpec spec;
  int64_t sequences = 0;
  int64_t bytes_per_token = 0;
  int64_t host_bytes_per_token = 0;
  // From Cache::Describe, for sketches: those in use, on the first node that has the cache.
  std::optional<Tensor> channel_scales;
};

struct SequenceInfo {
  std::string cache;
  std::vector<int64_t> lengths;  // Per layer.
  double lease_seconds = 0;
  int64_t reserved = 0;
};

struct ServerStatus {
  std::string version;
  std::string device;
  std::string device_name;
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
  int64_t pages_in_use = 0;
  int64_t caches = 0;
  int64_t sequences = 0;
  int64_t host_total_bytes = 0;
  int64_t host_free_bytes = 0;
  bool draining = false;
  int64_t allocated_bytes = 0;  // In pages from AllocatePages.
  // These three count from the server's start. The last two are of the queries that have a budget.
  double compute_seconds = 0;
  int64_t sparse_read_bytes = 0;
  int64_t sparse_dense_bytes = 0;
};

struct Node {
  std::string address;
  std::optional<ServerStatus> status;
  std::string error;  // Why there is no status.
};

struct AttentionOptions {
  // For the items that have none of their own.
  std::optional<Selection> selection;
  std::optional<double> scale;
  std::optional<double> soft_cap;
  std::optional<TensorView> sink_logits;  // float32 [q_heads]
  // Attend and Score only: where each query token stands. By default, at the last positions.
  std::vector<int64_t> positions;
  bool causal = true;
  // In place of a selection, one of these: [tokens, kv_heads, n], with -1 as padding.
  std::optional<TensorView> blocks;
  std::optional<TensorView> tokens;
  bool return_blocks = false;
  bool return_mass = false;
  bool return_tokens = false;
};

}  // namespace winnow
