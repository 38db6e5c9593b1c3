// What the library and a server are both told of pages and plans.
#pragma once

#include <cstdint>
#include <optional>

#include "winnow/dtype.h"
#include "winnow/representation.h"
#include "winnow/selection.h"

namespace winnow::paged {

// What a page holds.
struct PageSpec {
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  DType dtype = DType::kBFloat16;
  std::optional<int64_t> value_dim;  // The default is head_dim.
  // MLA: the value is the key's first value_dim channels, so there is no v.
  bool value_in_key = false;
  // Store keys and values as 8-bit floats. They still arrive in `dtype`.
  bool fp8 = false;
  std::optional<int64_t> page_tokens;  // A multiple of 64 and of block_size. The least by default.
  std::optional<int64_t> block_size;   // Tokens that are selected together. The default is 16.
  Representation representation = Representation::kSketch;
};

// All that the host knows of a batch.
struct PlanOptions {
  int64_t sequences = 0;
  int64_t most_pages = 0;  // The table's width.
  int64_t q_heads = 0;
  Selection selection;
  std::optional<int64_t> window;  // A query sees only this many tokens, its own included.
  // No sequence has more new tokens. Knowing that saves launching kernels for long runs.
  std::optional<int64_t> max_query_tokens;
  bool has_prompts = false;
  int64_t first_head = 0;          // The number of this rank's first KV head in the whole model.
  std::optional<Prefill> prefill;  // For the prompts, in place of exact attention.
};

// What a call reports of the tokens that it read.
enum class Listing : uint8_t { kNone, kBlocks, kTokens };

// Pages on a server, from Client::AllocatePages. They convert to `Pages`.
class RemotePages;

}  // namespace winnow::paged
