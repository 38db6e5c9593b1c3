// Sparse and dense attention over paged keys and values, in the caller's process, on a GPU or the
// CPU. docs/library.md is the manual.
//
// The caller owns all state: the memory, the page numbers and the stream. On a GPU, every call only
// enqueues work on `stream`, a cudaStream_t, and can be captured in a graph. On the CPU it returns
// when the work is done.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "winnow/page_spec.h"

namespace winnow::paged {

// A device is this, or a GPU's ordinal.
inline constexpr int kCpu = -1;

// A view of the caller's memory. Keys, values, queries, outputs and sketches may have any strides
// that keep each row contiguous and aligned to 16 bytes. Other arrays are row-major.
struct Array {
  using Sizes = absl::InlinedVector<int64_t, 4>;

  void* data = nullptr;
  DType dtype = DType::kUInt8;
  int device = kCpu;
  Sizes shape;
  Sizes strides;  // In elements. Empty means row-major.
};

// Pages in an engine's own layout.
struct PageArrays {
  Array keys;      // [pages, kv_heads, page_tokens, head_dim]
  Array values;    // [pages, kv_heads, page_tokens, value_dim]. For MLA, the start of `keys`.
  Array sketches;  // uint8 [pages, kv_heads, Pages::SketchBytes()]
  // With FP8, keys and values are uint8. These are float32 [pages, kv_heads, page_tokens, 2], or 1
  // for MLA, and `dtype` is that of q, k and v.
  std::optional<Array> fp8_scales;
  std::optional<DType> dtype;
  std::optional<int64_t> block_size;
  Representation representation = Representation::kSketch;
};

// A layer's channel scales, [kv_heads, head_dim], from a sample of its queries and its keys in host
// memory. One forward pass over 1,024 random tokens is enough.
absl::StatusOr<std::vector<float>> FindChannelScales(const Array& q, const Array& k);

// One layer's pages. It does not own their memory, which need not be cleared.
//
// `channel_scales` is float32 [kv_heads, head_dim] on the pages' device, or none for all ones. They
// must be finite and above 0, and not change while the pages hold keys. See docs/selection.md.
class Pages {
 public:
  // Pages on a server, which last until no copy of this is left. Their calls may be on any device,
  // and need no workspace. See docs/remote-pages.md.
  // NOLINTNEXTLINE(google-explicit-constructor): it is what the client's result is for.
  Pages(std::shared_ptr<RemotePages> remote);

  // The memory that Allocate() needs.
  static absl::StatusOr<int64_t> Bytes(const PageSpec& spec, int64_t count);
  // Lays pages out in `memory`, which is uint8.
  static absl::StatusOr<Pages> Allocate(const PageSpec& spec, int64_t count, const Array& memory,
                                        const std::optional<Array>& channel_scales);

  // Of one head of one page.
  static absl::StatusOr<int64_t> SketchBytes(const PageSpec& spec);
  static absl::StatusOr<Pages> View(const PageArrays& arrays,
                                    const std::optional<Array>& channel_scales);

  struct Impl;
  const Impl& impl() const { return *impl_; }

 private:
  explicit Pages(const Impl& impl);

  std::shared_ptr<const Impl> impl_;
};

// What only the device needs to know of a batch.
struct Batch {
  Array table;         // int32 [sequences, most_pages]: each sequence's page numbers.
  Array lengths;       // int32 [sequences], counting the new tokens. 0 is padding.
  Array query_starts;  // int32 [sequences + 1]: each sequence's first row in q, k and v.
  // If `has_prompts`, uint8 [sequences]: not 0 for those whose tokens are a prompt's.
  std::optional<Array> prompts;
};

// One forward pass's work, for any pages of the shape and the device that it was made for.
class Plan {
 public:
  // A plan's memory is `kFixedBytes + sequences * (kSequenceBytes + 4 * most_pages)`.
  static const int64_t kFixedBytes;
  static const int64_t kSequenceBytes;
  static int64_t Bytes(const PlanOptions& options);

  // `memory` is uint8. The plan is of no use until that has been filled, with the same options.
  static absl::StatusOr<Plan> Create(const Pages& pages, const PlanOptions& options,
                                     const Array& memory);
  // It keeps nothing of the batch's arrays.
  absl::Status Fill(const Batch& batch, void* stream = nullptr) const;

  // The width of Queries::blocks, or of Queries::tokens.
  int64_t ListWidth(Listing listing) const;
  // What a call with this many query tokens needs while it runs.
  int64_t WorkspaceBytes(int64_t tokens, Listing listing = Listing::kNone) const;

  // What one query token reads of one layer, if it is no prompt's and is the last of `length`.
  struct Traffic {
    int64_t bytes;        // Keys, values and representations.
    int64_t dense_bytes;  // What dense attention would read.
    // A selection with `mass` may read fewer than its most blocks, counted over the KV heads.
    int64_t most_blocks;
    int64_t block_bytes;
  };
  Traffic TrafficAt(int64_t length) const;

  struct Impl;
  const Impl& impl() const { return *impl_; }

 private:
  explicit Plan(const Impl& impl);

  std::shared_ptr<const Impl> impl_;
};

// The new tokens.
struct NewTokens {
  Array k;                 // [tokens, kv_heads, head_dim]
  std::optional<Array> v;  // [tokens, kv_heads, value_dim]. None for MLA.
};

// Their queries, and where the results go.
struct Queries {
  Array q;          // [tokens, q_heads, head_dim]
  Array out;        // [tokens, q_heads, value_dim]
  Array workspace;  // uint8. Calls on one stream can share it.

  int64_t layer = 0;            // Its number in the model, on which the draw depends.
  std::optional<double> scale;  // The default is 1 / sqrt(head_dim), and MLA has none.
  std::optional<double> soft_cap;
  std::optional<Array> sink_logits;  // float32 [q_heads]
  std::optional<Array> lse;          // float32 [tokens, q_heads]
  // One of these two may report what was read, whichever the plan's method reads. They are int32
  // [tokens, kv_heads, Plan::ListWidth()], and -1 is padding. Blocks are ascending and then padded.
  // Tokens and their padding are in any order.
  std::optional<Array> blocks;
  std::optional<Array> tokens;
  std::optional<Array> weights;  // With `tokens`, float32 of the same shape. 0 for padding.

  Listing listing() const {
    if (tokens) return Listing::kTokens;
    return blocks ? Listing::kBlocks : Listing::kNone;
  }
};

// Appends, then attends.
absl::Status Step(const Plan& plan, const Pages& pages, const NewTokens& tokens,
                  const Queries& queries, void* stream = nullptr);
// The two halves of a step.
absl::Status Append(const Plan& plan, const Pages& pages, const NewTokens& tokens,
                    void* stream = nullptr);
absl::Status Attend(const Plan& plan, const Pages& pages, const Queries& queries,
                    void* stream = nullptr);

// Copies whole pages, given as int32 [n] each. No target may be named twice, or be another pair's
// source. A pair with a number that is out of range is left out.
absl::Status Copy(const Pages& pages, const Array& source, const Array& target,
                  void* stream = nullptr);

}  // namespace winnow::paged
