#include "kernels/paged/arrays.h"
#include "kernels/paged/impl.h"
#include "kernels/paged/remote/calls.h"
#include "kernels/settings.h"
#include "winnow/status_macros.h"

namespace winnow::paged {
namespace {

std::string PlaceOf(const Pages::Impl& pages) {
  return pages.remote != nullptr ? "a server" : DeviceName(pages.device);
}

std::string Describe(const Pages::Impl& pages) {
  constexpr std::array kRepresentations = {"sketch", "mean", "min_max"};
  const Geometry& g = pages.pool.geometry;
  return absl::StrFormat(
      "%d pages on %s of %d tokens, %d heads, dims %d and %d, %s%s%s, and %s in blocks of %d",
      pages.count, PlaceOf(pages), g.page_tokens, g.kv_heads, g.head_dim, g.value_dim,
      NameOf(g.dtype), g.fp8 ? " as fp8" : "", g.value_in_key ? ", value_in_key" : "",
      kRepresentations[static_cast<int>(g.representation) - 1], g.block_size);
}

absl::Status CheckMatch(const Pages::Impl& planned, const Pages::Impl& given) {
  const bool same_place = planned.remote != nullptr
                              ? given.remote != nullptr
                              : given.remote == nullptr && planned.device == given.device;
  if (planned.pool.geometry == given.pool.geometry && planned.count == given.count && same_place) {
    return absl::OkStatus();
  }
  return Invalid("pages has %s, and the plan is for %s", Describe(given), Describe(planned));
}

absl::Status AddTokens(const NewTokens& tokens, int device, PagedBatch& batch) {
  const Geometry& g = batch.geometry();
  WINNOW_ASSIGN_OR_RETURN(batch.operands.k, RowsOf(tokens.k, {"k",
                                                              device,
                                                              g.dtype,
                                                              {batch.rows, g.kv_heads, g.head_dim},
                                                              "[tokens, kv_heads, head_dim]"}));
  if (g.value_in_key) {
    return tokens.v ? Invalid("v is given, and must not be: these pages have value_in_key")
                    : absl::OkStatus();
  }
  if (!tokens.v) return Invalid("v is missing, and is needed without value_in_key");
  WINNOW_ASSIGN_OR_RETURN(batch.operands.v,
                          RowsOf(*tokens.v, {"v",
                                             device,
                                             g.dtype,
                                             {batch.rows, g.kv_heads, g.value_dim},
                                             "[tokens, kv_heads, value_dim]"}));
  return absl::OkStatus();
}

// Points `data` at the array, if there is one.
template <typename T>
absl::Status Override(const std::optional<Array>& array, const Wanted& wanted, T*& data) {
  if (!array) return absl::OkStatus();
  data = static_cast<T*>(array->data);
  return CheckRowMajor(*array, wanted);
}

// Points the read lists at the caller's arrays, if it wants them.
absl::Status AddListing(const Plan::Impl& plan, const Queries& queries, PagedBatch& batch) {
  if (queries.blocks && queries.tokens) return Invalid("blocks and tokens cannot both be reported");
  if (queries.tokens.has_value() != queries.weights.has_value()) {
    return Invalid("weights must be given with tokens, and only then");
  }
  if (queries.listing() == Listing::kNone) return absl::OkStatus();
  if (!plan.options.selection.dense) {
    WINNOW_RETURN_IF_ERROR(
        CheckReport(plan.batch.selector, queries.tokens ? Report::kTokens : Report::kBlocks));
  }
  Operands& operands = batch.operands;
  operands.reports_lists = true;
  const std::array<int64_t, 3> shape = {batch.rows, batch.geometry().kv_heads,
                                        operands.lists.width};
  const auto wanted = [&](absl::string_view field, DType dtype) {
    return Wanted{field, plan.pages.device, dtype, shape, "[tokens, kv_heads, list width]"};
  };
  int*& indices = operands.lists.indices;
  WINNOW_RETURN_IF_ERROR(Override(queries.blocks, wanted("blocks", DType::kInt32), indices));
  WINNOW_RETURN_IF_ERROR(Override(queries.tokens, wanted("tokens", DType::kInt32), indices));
  return Override(queries.weights, wanted("weights", DType::kFloat32), operands.draws.weights);
}

absl::Status AddWorkspace(const Plan& plan, const Queries& queries, PagedCall& call) {
  Operands& operands = call.batch.operands;
  const WorkspaceLayout layout(plan, call.bounds, queries.listing());
  WINNOW_ASSIGN_OR_RETURN(Address memory, MemoryOf(queries.workspace, "workspace",
                                                   plan.impl().pages.device, layout.end));
  call.batch.partials = reinterpret_cast<float*>(memory + layout.partials);
  call.scratch = {memory + layout.scoring, memory + layout.end};
  operands.lse = reinterpret_cast<float*>(memory + layout.lse);
  operands.lists = {reinterpret_cast<int*>(memory + layout.list_indices),
                    reinterpret_cast<int*>(memory + layout.list_pages), layout.list_width};
  operands.bands = {reinterpret_cast<int*>(memory + layout.band_groups),
                    reinterpret_cast<int*>(memory + layout.band_pages),
                    reinterpret_cast<int*>(memory + layout.band_skipped), layout.band_width};
  if (call.bounds.most_stripes > 0) {
    operands.draws = {reinterpret_cast<float*>(memory + layout.weights),
                      reinterpret_cast<HeadBar*>(memory + layout.bars), call.bounds.most_stripes};
  }
  return absl::OkStatus();
}

absl::Status AddQueries(const Plan& plan, const Queries& queries, PagedCall& call) {
  const Geometry& g = call.batch.geometry();
  const int device = plan.impl().pages.device;
  const int rows = call.batch.rows;
  const int heads = call.batch.q_heads();
  Operands& operands = call.batch.operands;
  WINNOW_ASSIGN_OR_RETURN(
      operands.q,
      RowsOf(queries.q,
             {"q", device, g.dtype, {rows, heads, g.head_dim}, "[tokens, q_heads, head_dim]"}));
  WINNOW_ASSIGN_OR_RETURN(
      operands.output,
      RowsOf(queries.out,
             {"out", device, g.dtype, {rows, heads, g.value_dim}, "[tokens, q_heads, value_dim]"}));
  WINNOW_RETURN_IF_ERROR(CheckRange("layer", queries.layer, 0, std::numeric_limits<int>::max()));
  WINNOW_RETURN_IF_ERROR(SetLogits(queries.scale, queries.soft_cap, g, operands));

  operands.layer = static_cast<int>(queries.layer);
  operands.first_head = static_cast<int>(plan.impl().options.first_head);

  operands.lists.width = static_cast<int>(plan.ListWidth(queries.listing()));
  if (plan.impl().pages.remote == nullptr)
    WINNOW_RETURN_IF_ERROR(AddWorkspace(plan, queries, call));
  WINNOW_RETURN_IF_ERROR(Override(queries.sink_logits,
                                  {"sink_logits", device, DType::kFloat32, {heads}, "[q_heads]"},
                                  operands.sink_logits));
  WINNOW_RETURN_IF_ERROR(
      Override(queries.lse, {"lse", device, DType::kFloat32, {rows, heads}, "[tokens, q_heads]"},
               operands.lse));
  return AddListing(plan.impl(), queries, call.batch);
}

// Either half may be null.
absl::Status Run(const Plan& plan, const Pages& pages, const NewTokens* tokens,
                 const Queries* queries, void* stream) {
  const EngineBatch& planned = plan.impl().batch;
  const Pages::Impl& own = pages.impl();
  WINNOW_RETURN_IF_ERROR(CheckMatch(plan.impl().pages, own));
  const Array::Sizes& shape = queries != nullptr ? queries->q.shape : tokens->k.shape;
  const int64_t rows = shape.empty() ? 0 : shape[0];
  WINNOW_RETURN_IF_ERROR(CheckRange("the number of tokens", rows, 0, planned.most_rows));

  PagedCall call = {.batch = {.pool = own.pool,
                              .tiling = planned.planner.tiling,
                              .operands = {.channel_scales = own.channel_scales},
                              .rows = static_cast<int>(rows),
                              .tables = planned.plan.tables,
                              .writes = planned.plan.writes,
                              .write_count = planned.sequences,
                              .runs = planned.plan.runs,
                              .run_count = 2 * planned.sequences,
                              .planned = planned.plan.work},
                    .bounds = plan.impl().BoundsFor(static_cast<int>(rows))};
  if (queries != nullptr) {
    WINNOW_RETURN_IF_ERROR(AddQueries(plan, *queries, call));
  } else {
    call.bounds.work.rows = 0;
  }
  if (tokens != nullptr) {
    WINNOW_RETURN_IF_ERROR(AddTokens(*tokens, plan.impl().pages.device, call.batch));
  } else {
    call.bounds.work.pieces = call.bounds.work.units = call.bounds.most_written = 0;
  }
  if (own.remote != nullptr) {
    return remote::Step(*own.remote, plan.impl(), call.batch, tokens != nullptr, queries, stream);
  }
  return own.kernels->Run(call, stream, Haste::kThread);
}

}  // namespace

absl::Status Step(const Plan& plan, const Pages& pages, const NewTokens& tokens,
                  const Queries& queries, void* stream) {
  return Run(plan, pages, &tokens, &queries, stream);
}

absl::Status Append(const Plan& plan, const Pages& pages, const NewTokens& tokens, void* stream) {
  return Run(plan, pages, &tokens, nullptr, stream);
}

absl::Status Attend(const Plan& plan, const Pages& pages, const Queries& queries, void* stream) {
  return Run(plan, pages, nullptr, &queries, stream);
}

}  // namespace winnow::paged
