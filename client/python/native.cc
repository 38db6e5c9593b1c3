// The C++ client as it is. The package's other modules give it its Python manners.
#include <nanobind/stl/optional.h>

#include "casters.h"
#include "winnow/client.h"

namespace winnow::python {
namespace {

Client Connect(const std::string& address, double timeout, double retry_for) {
  const auto interrupted = [] {
    const nb::gil_scoped_acquire acquire;
    return PyErr_CheckSignals() != 0;
  };
  return Wait([&] {
    return Client::Connect(address, {.timeout = std::chrono::duration<double>(timeout),
                                     .retry_for = std::chrono::duration<double>(retry_for),
                                     .interrupted = interrupted});
  });
}

template <typename T>
using Maybe = std::optional<T>;

void BindOptions(nb::module_& m) {
  nb::enum_<DType>(m, "DType")
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("float32", DType::kFloat32);
  nb::enum_<CacheSpec::Representation>(m, "Representation")
      .value("sketch", CacheSpec::Representation::kSketch)
      .value("mean", CacheSpec::Representation::kMean)
      .value("min_max", CacheSpec::Representation::kMinMax);
  nb::class_<CacheSpec>(m, "CacheSpec")
      .def(nb::init<int64_t, int64_t, int64_t, DType, Maybe<int64_t>, Maybe<int64_t>,
                    CacheSpec::Representation, bool, Maybe<int64_t>, Maybe<int64_t>, bool>())
      .def_ro("layers", &CacheSpec::layers)
      .def_ro("kv_heads", &CacheSpec::kv_heads)
      .def_ro("head_dim", &CacheSpec::head_dim)
      .def_ro("dtype", &CacheSpec::dtype)
      .def_ro("value_dim", &CacheSpec::value_dim)
      .def_ro("block_size", &CacheSpec::block_size)
      .def_ro("representation", &CacheSpec::representation)
      .def_ro("value_in_key", &CacheSpec::value_in_key)
      .def_ro("window", &CacheSpec::window)
      .def_ro("rollback", &CacheSpec::rollback)
      .def_ro("fp8", &CacheSpec::fp8);
  nb::class_<Selection>(m, "Selection")
      .def(nb::init<Maybe<int64_t>, Maybe<double>, Maybe<int64_t>, Maybe<int64_t>, bool, bool,
                    Maybe<double>>());
  nb::class_<AttentionOptions>(m, "AttentionOptions")
      .def(
          nb::init<Maybe<Selection>, Maybe<double>, Maybe<double>, Maybe<TensorView>,
                   std::vector<int64_t>, bool, Maybe<TensorView>, Maybe<TensorView>, bool, bool>());
  nb::class_<Item>(m, "Item").def(
      nb::init<Sequence, int64_t, int64_t, Maybe<Selection>, Maybe<int64_t>>());
  nb::class_<Cut>(m, "Cut").def(nb::init<Sequence, Maybe<int64_t>>());
}

void BindResults(nb::module_& m) {
  nb::class_<Tensor>(m, "Tensor")
      .def("array", ToArray, nb::rv_policy::reference_internal,
           nb::sig("def array(self) -> object"));
  nb::class_<CacheInfo>(m, "CacheInfo")
      .def_ro("name", &CacheInfo::name)
      .def_ro("spec", &CacheInfo::spec)
      .def_ro("sequences", &CacheInfo::sequences)
      .def_ro("bytes_per_token", &CacheInfo::bytes_per_token);
  nb::class_<SequenceInfo>(m, "SequenceInfo")
      .def_ro("cache", &SequenceInfo::cache)
      .def_ro("lengths", &SequenceInfo::lengths)
      .def_ro("lease_seconds", &SequenceInfo::lease_seconds);
  nb::class_<ServerStatus>(m, "ServerStatus")
      .def_ro("version", &ServerStatus::version)
      .def_ro("device", &ServerStatus::device)
      .def_ro("device_name", &ServerStatus::device_name)
      .def_ro("total_bytes", &ServerStatus::total_bytes)
      .def_ro("free_bytes", &ServerStatus::free_bytes)
      .def_ro("pages_in_use", &ServerStatus::pages_in_use)
      .def_ro("caches", &ServerStatus::caches)
      .def_ro("sequences", &ServerStatus::sequences);
  nb::class_<AttentionResult>(m, "AttentionResult")
      .def_ro("output", &AttentionResult::output)
      .def_ro("lse", &AttentionResult::lse)
      .def_ro("blocks", &AttentionResult::blocks)
      .def_ro("bytes_read", &AttentionResult::bytes_read)
      .def_ro("dense_bytes", &AttentionResult::dense_bytes)
      .def_ro("compute_seconds", &AttentionResult::compute_seconds)
      .def_ro("mass", &AttentionResult::mass);
  nb::class_<Scores>(m, "Scores")
      .def_ro("scores", &Scores::scores)
      .def_ro("counts", &Scores::counts);
  nb::class_<KeysAndValues>(m, "KeysAndValues")
      .def_ro("k", &KeysAndValues::k)
      .def_ro("v", &KeysAndValues::v);
  nb::class_<Representations>(m, "Representations")
      .def_ro("start", &Representations::start)
      .def_ro("means", &Representations::means)
      .def_ro("signs", &Representations::signs)
      .def_ro("magnitudes", &Representations::magnitudes)
      .def_ro("minima", &Representations::minima)
      .def_ro("maxima", &Representations::maxima);
  nb::class_<TopKResult>(m, "TopKResult")
      .def_ro("values", &TopKResult::values)
      .def_ro("indices", &TopKResult::indices)
      .def_ro("offsets", &TopKResult::offsets);
}

void BindClient(nb::module_& m) {
  nb::class_<Sequence>(m, "Sequence")
      .def_prop_ro("handle", &Sequence::handle)
      .def("describe", Blocking(&Sequence::Describe))
      .def("length", Blocking(&Sequence::Length))
      .def("fork", Blocking(&Sequence::Fork))
      .def("truncate", Blocking(&Sequence::Truncate))
      .def("renew", Blocking(&Sequence::Renew))
      .def("release", Blocking(&Sequence::Release))
      .def("read", Blocking(&Sequence::Read))
      .def("read_representations", Blocking(&Sequence::ReadRepresentations));
  nb::class_<Cache>(m, "Cache")
      .def_prop_ro("name", &Cache::name)
      .def_prop_ro("spec", &Cache::spec)
      .def("describe", Blocking(&Cache::Describe))
      .def("create_sequences", Blocking(&Cache::CreateSequences))
      .def("adopt_sequence", Blocking(&Cache::AdoptSequence))
      .def("append", Blocking(&Cache::Append))
      .def("attend", Blocking(&Cache::Attend))
      .def("step", Blocking(&Cache::Step))
      .def("score", Blocking(&Cache::Score));
  nb::class_<Operators>(m, "Operators")
      .def("block_means", Blocking(&Operators::BlockMeans))
      .def("sparse_dot_product", Blocking(&Operators::SparseDotProduct))
      .def("top_k", Blocking(&Operators::TopK));
  nb::class_<Client>(m, "Client")
      .def("declare_cache", Blocking(&Client::DeclareCache))
      .def("open_cache", Blocking(&Client::OpenCache))
      .def("list_caches", Blocking(&Client::ListCaches))
      .def("delete_cache", Blocking(&Client::DeleteCache))
      .def("fork", Blocking(&Client::Fork))
      .def("truncate", Blocking(&Client::Truncate))
      .def("release", Blocking(&Client::Release))
      .def("status", Blocking(&Client::Status))
      .def("ops", &Client::ops)
      .def("close", &Client::Close, nb::call_guard<nb::gil_scoped_release>());
  m.def("connect", Connect);
}

}  // namespace
}  // namespace winnow::python

NB_MODULE(_native, m) {
  // Objects that a program still holds when it exits are no leak.
  nanobind::set_leak_warnings(false);
  winnow::python::BindOptions(m);
  winnow::python::BindResults(m);
  winnow::python::BindClient(m);
}
