#include "kernels/paged/arrays.h"
#include "kernels/paged/impl.h"
#include "kernels/settings.h"
#include "winnow/status_macros.h"

namespace winnow::paged {
namespace {

std::string Describe(const Pages::Impl& pages) {
  constexpr std::array kRepresentations = {"sketch", "mean", "min_max"};
  const Geometry& g = pages.pool.geometry;
  return absl::StrFormat(
      "%d pages on %s of %d tokens, %d heads, dims %d and %d, %s%s%s, and %s in blocks of %d",
      pages.count, DeviceName(pages.device), g.page_tokens, g.kv_heads, g.head_dim, g.value_dim,
      NameOf(g.dtype), g.fp8 ? " as fp8" : "", g.value_in_key ? ", value_in_key" : "",
      kRepresentations[static_cast<int>(g.representation) - 1], g.block_size);
}

absl::Status CheckMatch(const Pages::Impl& planned, const Pages::Impl& given) {
  if (planned.pool.geometry == given.pool.geometry && planned.count == given.count &&
      planned.device == given.device) {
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

  operands.reports_blocks = queries.blocks.has_value();
  const WorkspaceLayout layout(plan, call.bounds, operands.reports_blocks);
  WINNOW_ASSIGN_OR_RETURN(Address memory,
                          MemoryOf(queries.workspace, "workspace", device, layout.end));
  call.batch.partials = reinterpret_cast<float*>(memory + layout.partials);
  call.scratch = {memory + layout.scoring, memory + layout.end};
  operands.lse = reinterpret_cast<float*>(memory + layout.lse);
  operands.lists = {reinterpret_cast<int*>(memory + layout.list_indices),
                    reinterpret_cast<int*>(memory + layout.list_pages), layout.list_width};

  WINNOW_RETURN_IF_ERROR(Override(queries.sink_logits,
                                  {"sink_logits", device, DType::kFloat32, {heads}, "[q_heads]"},
                                  operands.sink_logits));
  WINNOW_RETURN_IF_ERROR(
      Override(queries.lse, {"lse", device, DType::kFloat32, {rows, heads}, "[tokens, q_heads]"},
               operands.lse));
  return Override(queries.blocks,
                  {"blocks",
                   device,
                   DType::kInt32,
                   {rows, g.kv_heads, layout.list_width},
                   "[tokens, kv_heads, most blocks]"},
                  operands.lists.indices);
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
    WINNOW_RETURN_IF_ERROR(AddTokens(*tokens, own.device, call.batch));
  } else {
    call.bounds.work.pieces = call.bounds.work.units = call.bounds.most_written = 0;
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
