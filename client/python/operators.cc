// The C++ client's operators as they are. Whoever makes a struct of views keeps their arrays alive.
#include "casters.h"

namespace winnow::python {
namespace {

using View = Maybe<TensorView>;

void BindArguments(nb::module_& m) {
  nb::class_<SparsePattern>(m, "SparsePattern")
      .def(nb::init<View, View, View, View>())
      .def_static("stored",
                  [](const Stored& stored) { return SparsePattern{.handle = stored.handle}; });
  nb::class_<ClusterOptions>(m, "ClusterOptions")
      .def(nb::init<int64_t, int64_t, int64_t, uint64_t, View>());
  nb::class_<SoftmaxOptions>(m, "SoftmaxOptions").def(nb::init<bool, bool>());
  nb::class_<SparseAttentionInputs>(m, "SparseAttentionInputs")
      .def(nb::init<TensorView, TensorView, TensorView, SparsePattern, View, View>());
  nb::class_<BlockMatrixSpec>(m, "BlockMatrixSpec")
      .def(nb::init<DType, int64_t, int64_t, int64_t, int64_t>())
      .def_ro("dtype", &BlockMatrixSpec::dtype)
      .def_ro("height", &BlockMatrixSpec::height)
      .def_ro("width", &BlockMatrixSpec::width)
      .def_ro("block_height", &BlockMatrixSpec::block_height)
      .def_ro("block_width", &BlockMatrixSpec::block_width);
  nb::class_<BlockMatrixSource>(m, "BlockMatrixSource")
      .def(nb::init<View, View, Maybe<int64_t>, View, View, bool, uint64_t>());
}

void BindOutcomes(nb::module_& m) {
  nb::class_<TopKResult>(m, "TopKResult")
      .def_ro("values", &TopKResult::values)
      .def_ro("indices", &TopKResult::indices)
      .def_ro("offsets", &TopKResult::offsets);
  nb::class_<Clusters>(m, "Clusters")
      .def_ro("groups", &Clusters::groups)
      .def_ro("counts", &Clusters::counts);
  nb::class_<SparseAttentionResult>(m, "SparseAttentionResult")
      .def_ro("output", &SparseAttentionResult::output)
      .def_ro("scores", &SparseAttentionResult::scores)
      .def_ro("probabilities", &SparseAttentionResult::probabilities);
  nb::class_<BlockIndex>(m, "BlockIndex")
      .def_ro("positions", &BlockIndex::positions)
      .def_ro("mask", &BlockIndex::mask)
      .def_ro("row_offsets", &BlockIndex::row_offsets)
      .def_ro("row_pairs", &BlockIndex::row_pairs)
      .def_ro("column_offsets", &BlockIndex::column_offsets)
      .def_ro("column_pairs", &BlockIndex::column_pairs);
}

void BindMatrix(nb::module_& m) {
  nb::class_<BlockMatrix>(m, "BlockMatrix")
      .def_prop_ro("handle", [](const BlockMatrix& matrix) { return Stored{matrix.handle()}; })
      .def_prop_ro("spec", &BlockMatrix::spec)
      .def_prop_ro("slots", &BlockMatrix::slots)
      .def("keeping", &BlockMatrix::Keeping)
      .def("matmul", Blocking(&BlockMatrix::Matmul))
      .def("sampled_product", Blocking(&BlockMatrix::SampledProduct))
      .def("overwrite_with_product", Blocking(&BlockMatrix::OverwriteWithProduct))
      .def("version", Blocking(&BlockMatrix::Version))
      .def("index", Blocking(&BlockMatrix::Index))
      .def("values", Blocking(&BlockMatrix::Values))
      .def("set_values", Blocking(&BlockMatrix::SetValues))
      .def("to_dense", Blocking(&BlockMatrix::ToDense))
      .def("save", Blocking(&BlockMatrix::Save))
      .def("block_norm", Blocking(&BlockMatrix::BlockNorm))
      .def("block_replace", Blocking(&BlockMatrix::BlockReplace))
      .def("prune", Blocking(&BlockMatrix::Prune));
}

}  // namespace

void BindOperators(nb::module_& m) {
  BindArguments(m);
  BindOutcomes(m);
  BindMatrix(m);
  nb::class_<Operators>(m, "Operators")
      .def("keeping", &Operators::Keeping)
      .def("store_pattern",
           [](const Operators& ops, const SparsePattern& pattern, int64_t keys) {
             return Stored{Wait([&] { return ops.StorePattern(pattern, keys); })};
           })
      .def("release",
           [](const Operators& ops, const Stored& stored) {
             Wait([&] { return ops.Release(stored.handle); });
           })
      .def("sparse_dot_product",
           [](const Operators& ops, const TensorView& q, const TensorView& k,
              const SparsePattern& pattern) {
             return Wait([&] { return ops.SparseDotProduct(q, k, pattern); });
           })
      .def("store", Blocking(&Operators::Store))
      .def("read", Blocking(&Operators::Read))
      .def("block_means", Blocking(&Operators::BlockMeans))
      .def("top_k", Blocking(&Operators::TopK))
      .def("sparse_dot_product_backward", Blocking(&Operators::SparseDotProductBackward))
      .def("sparse_weighted_average", Blocking(&Operators::SparseWeightedAverage))
      .def("sparse_weighted_average_backward", Blocking(&Operators::SparseWeightedAverageBackward))
      .def("cluster_queries", Blocking(&Operators::ClusterQueries))
      .def("aggregate", Blocking(&Operators::Aggregate))
      .def("broadcast", Blocking(&Operators::Broadcast))
      .def("softmax", Blocking(&Operators::Softmax))
      .def("softmax_backward", Blocking(&Operators::SoftmaxBackward))
      .def("sparse_attention", Blocking(&Operators::SparseAttention))
      .def("sparse_attention_backward", Blocking(&Operators::SparseAttentionBackward))
      .def("create_matrix", Blocking(&Operators::CreateMatrix))
      .def("load_matrix", Blocking(&Operators::LoadMatrix))
      .def("adopt_matrix", Blocking(&Operators::AdoptMatrix));
}

}  // namespace winnow::python
