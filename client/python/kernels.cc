// The C++ library as it is, on arrays that come through DLPack. winnow/paged gives it its Python
// manners.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "exchange.h"
#include "remote.h"

namespace winnow::python {
namespace {

template <typename T>
using Maybe = std::optional<T>;
using Tensor = nb::handle;  // Or None.
using SelectionFields = std::tuple<Maybe<int64_t>, Maybe<double>, Maybe<int64_t>, Maybe<int64_t>,
                                   bool, bool, Maybe<double>, Maybe<int>>;

paged::Array ArrayOf(Tensor tensor, const char* field) { return Exchanged(tensor, field).array(); }

Maybe<paged::Array> ArrayOrNone(Tensor tensor, const char* field) {
  return tensor.is_none() ? std::nullopt : Maybe<paged::Array>(ArrayOf(tensor, field));
}

// q, k or v: itself if its rows are contiguous and aligned, and otherwise a copy whose rows are.
Exchanged Rows(Tensor tensor, const char* field) {
  Exchanged given(tensor, field);
  const paged::Array array = given.array();
  if (array.shape.size() != 3) return given;
  const int64_t strides = (array.strides[0] | array.strides[1]) * SizeOf(array.dtype);
  if (array.strides[2] == 1 && (reinterpret_cast<intptr_t>(array.data) | strides) % 16 == 0) {
    return given;
  }
  return {tensor.attr("new_empty")(tensor.attr("shape")).attr("copy_")(tensor), field};
}

struct NewRows {
  NewRows(Tensor keys, Tensor values) : k(Rows(keys, "k")) {
    if (!values.is_none()) v = Rows(values, "v");
  }
  paged::NewTokens tokens() const { return {k.array(), v ? v->array() : Maybe<paged::Array>()}; }

  Exchanged k;
  Maybe<Exchanged> v;
};

int64_t SketchBytes(int64_t head_dim, int dtype, Maybe<int64_t> page_tokens, int64_t block_size,
                    int representation) {
  // Only the keys matter, so any number of heads and any values will do.
  return Unwrap(
      paged::Pages::SketchBytes({.kv_heads = 1,
                                 .head_dim = head_dim,
                                 .dtype = static_cast<DType>(dtype),
                                 .value_dim = 8,
                                 .page_tokens = page_tokens,
                                 .block_size = block_size,
                                 .representation = static_cast<Representation>(representation)}));
}

std::vector<float> FindChannelScales(Tensor q, Tensor k) {
  const Exchanged queries = Rows(q, "q");
  const Exchanged keys = Rows(k, "k");
  return Unwrap(paged::FindChannelScales(queries.array(), keys.array()));
}

paged::Pages ViewPages(Tensor keys, Tensor values, Tensor sketches, Tensor fp8_scales,
                       Tensor channel_scales, int dtype, Maybe<int64_t> block_size,
                       int representation) {
  return Unwrap(paged::Pages::View(
      {ArrayOf(keys, "keys"), ArrayOf(values, "values"), ArrayOf(sketches, "sketches"),
       ArrayOrNone(fp8_scales, "fp8_scales"), static_cast<DType>(dtype), block_size,
       static_cast<Representation>(representation)},
      ArrayOrNone(channel_scales, "channel_scales")));
}

paged::Pages ViewRemotePages(nb::handle remote) { return nb::cast<Remote>(remote).pages; }

paged::Plan CreatePlan(const paged::Pages& pages, Tensor memory, int64_t sequences,
                       int64_t most_pages, int64_t q_heads, Maybe<int64_t> window,
                       Maybe<int64_t> max_query_tokens, bool has_prompts, int64_t first_head,
                       Maybe<double> prefill_mass, const SelectionFields& fields) {
  const auto& [budget, ratio, sinks, recent, shared, dense, mass, method] = fields;
  Selection selection = {budget, ratio, sinks, recent, shared, dense, mass};
  if (method) selection.method = static_cast<Selection::Method>(*method);
  const auto prefill = prefill_mass ? std::optional(Prefill{*prefill_mass}) : std::nullopt;
  return Unwrap(paged::Plan::Create(pages,
                                    {sequences, most_pages, q_heads, selection, window,
                                     max_query_tokens, has_prompts, first_head, prefill},
                                    ArrayOf(memory, "memory")));
}

void FillPlan(const paged::Plan& plan, Tensor table, Tensor lengths, Tensor query_starts,
              Tensor prompts) {
  const paged::Batch batch = {ArrayOf(table, "table"), ArrayOf(lengths, "lengths"),
                              ArrayOf(query_starts, "query_starts"),
                              ArrayOrNone(prompts, "prompts")};
  void* stream = Exchanged(table, "table").stream();
  Wait([&] { return plan.Fill(batch, stream); });
}

void Append(const paged::Plan& plan, const paged::Pages& pages, Tensor k, Tensor v) {
  const NewRows rows(k, v);
  void* stream = rows.k.stream();
  Wait([&] { return paged::Append(plan, pages, rows.tokens(), stream); });
}

// With a k, it is a whole step.
void Attend(const paged::Plan& plan, const paged::Pages& pages, Tensor q, Tensor k, Tensor v,
            Tensor out, int64_t layer, Maybe<double> scale, Maybe<double> soft_cap,
            Tensor sink_logits, Tensor lse, Tensor blocks, Tensor tokens, Tensor weights) {
  const Exchanged q_rows = Rows(q, "q");
  paged::Queries queries = {.q = q_rows.array(),
                            .out = ArrayOf(out, "out"),
                            .layer = layer,
                            .scale = scale,
                            .soft_cap = soft_cap,
                            .sink_logits = ArrayOrNone(sink_logits, "sink_logits"),
                            .lse = ArrayOrNone(lse, "lse"),
                            .blocks = ArrayOrNone(blocks, "blocks"),
                            .tokens = ArrayOrNone(tokens, "tokens"),
                            .weights = ArrayOrNone(weights, "weights")};
  const int64_t count = queries.q.shape.empty() ? 0 : queries.q.shape[0];
  const auto workspace = q_rows.Allocate(plan.WorkspaceBytes(count, queries.listing()));
  queries.workspace = Exchanged::ArrayOf(workspace->tensor);
  void* stream = q_rows.stream();
  if (k.is_none()) return Wait([&] { return paged::Attend(plan, pages, queries, stream); });
  const NewRows rows(k, v);
  Wait([&] { return paged::Step(plan, pages, rows.tokens(), queries, stream); });
}

void Copy(const paged::Pages& pages, Tensor source, Tensor target) {
  const Exchanged from(source, "source");
  const paged::Array to = ArrayOf(target, "target");
  void* stream = from.stream();
  Wait([&] { return paged::Copy(pages, from.array(), to, stream); });
}

// Defines a function all of whose arguments may be None.
template <typename Result, typename... Args>
void Define(nb::module_& m, const char* name, Result (*function)(Args...)) {
  m.def(name, function, (static_cast<void>(sizeof(Args)), nb::arg().none())...);
}

}  // namespace

NB_MODULE(_kernels, m) {
  nb::class_<paged::Pages>(m, "Pages").doc() = "One layer's pages.";
  nb::class_<paged::Plan>(m, "Plan")
      .def("list_width",
           [](const paged::Plan& plan, bool of_tokens) {
             return plan.ListWidth(of_tokens ? paged::Listing::kTokens : paged::Listing::kBlocks);
           })
      .def("traffic_at", [](const paged::Plan& plan, int64_t length) {
        const auto [bytes, dense_bytes, most_blocks, block_bytes] = plan.TrafficAt(length);
        return std::tuple(bytes, dense_bytes, most_blocks, block_bytes);
      });
  m.attr("EXACT_PROMPT_TOKENS") = Prefill::kExactTokens;
  m.attr("PLAN_FIXED_BYTES") = paged::Plan::kFixedBytes;
  m.attr("PLAN_SEQUENCE_BYTES") = paged::Plan::kSequenceBytes;
  Define(m, "sketch_bytes", SketchBytes);
  Define(m, "find_channel_scales", FindChannelScales);
  Define(m, "view_pages", ViewPages);
  Define(m, "view_remote_pages", ViewRemotePages);
  Define(m, "create_plan", CreatePlan);
  Define(m, "fill_plan", FillPlan);
  Define(m, "append", Append);
  Define(m, "attend", Attend);
  Define(m, "copy", Copy);
}

}  // namespace winnow::python
