// The C++ client as it is. The package's other modules give it its Python manners.
#include "absl/synchronization/mutex.h"
#include "casters.h"
#include "files/files.h"
#include "remote.h"
#include "winnow/client.h"

namespace winnow::python {
namespace {

// `write` is given the file's descriptor.
void WriteAtomically(const std::string& path, const nb::typed<nb::callable, void(int)>& write) {
  Unwrap(client::WriteAtomically(path, [&](std::FILE* file) {
    write(fileno(file));
    return absl::OkStatus();
  }));
}

Client Connect(const std::vector<std::string>& addresses, double timeout, double retry_for,
               bool shared_memory, int max_in_flight, double keepalive, const std::string& token,
               const Maybe<Tls>& tls) {
  using Seconds = std::chrono::duration<double>;
  const auto main_thread =
      nb::cast<uint64_t>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  // Only that thread runs signal handlers. Once one has raised, all the rest of the call gives up.
  const auto interrupted = [main_thread] {
    if (PyThread_get_thread_ident() != main_thread) return false;
    const nb::gil_scoped_acquire acquire;
    return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  };
  return Wait([&] {
    return Client::ConnectAll(
        addresses, {Seconds(timeout), Seconds(retry_for), interrupted, shared_memory, max_in_flight,
                    Seconds(keepalive), token, tls});
  });
}

// A batch's items, made in one call. An empty list of selections or positions means none for all.
struct Items {
  Items(const std::vector<const Sequence*>& sequences, const std::vector<int64_t>& layers,
        const std::vector<int64_t>& lengths, const std::vector<Maybe<Selection>>& selections,
        const std::vector<Maybe<int64_t>>& positions) {
    list.reserve(sequences.size());
    for (size_t i = 0; i < sequences.size(); ++i) {
      list.push_back({*sequences[i], layers.at(i), lengths.at(i),
                      selections.empty() ? std::nullopt : selections.at(i),
                      positions.empty() ? std::nullopt : positions.at(i)});
    }
  }
  std::vector<Item> list;
};

template <typename Result, typename... Args>
auto OnBatch(Result (Cache::*method)(std::span<const Item>, Args...) const) {
  return [method](const Cache& self, const Items& items, Args... args) {
    return Wait([&] { return (self.*method)(items.list, args...); });
  };
}

template <typename Future>
void BindFuture(nb::module_& m, const char* name) {
  nb::class_<Future>(m, name)
      .def("ready", &Future::Ready)
      .def("wait", Blocking(&Future::Wait))
      .def("get", Blocking(&Future::Get));
}

void BindOptions(nb::module_& m) {
  nb::enum_<DType>(m, "DType")
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("float32", DType::kFloat32)
      .value("float64", DType::kFloat64);
  nb::enum_<CacheSpec::Representation>(m, "Representation")
      .value("sketch", CacheSpec::Representation::kSketch)
      .value("mean", CacheSpec::Representation::kMean)
      .value("min_max", CacheSpec::Representation::kMinMax);
  nb::class_<CacheSpec>(m, "CacheSpec")
      .def(nb::init<int64_t, int64_t, int64_t, DType, Maybe<int64_t>, Maybe<int64_t>,
                    CacheSpec::Representation, bool, Maybe<int64_t>, Maybe<int64_t>, bool, bool,
                    Maybe<int64_t>>())
      .def("set_channel_scales",
           [](CacheSpec& spec, const Shape& shape, const nb::bytes& floats) {
             spec.channel_scales = {DType::kFloat32, shape, {floats.c_str(), floats.size()}};
           })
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
      .def_ro("fp8", &CacheSpec::fp8)
      .def_ro("host", &CacheSpec::host)
      .def_ro("hot_tokens", &CacheSpec::hot_tokens);
  nb::class_<paged::PageSpec>(m, "PageSpec")
      .def(nb::init<int64_t, int64_t, DType, int64_t, bool, bool, int64_t, int64_t,
                    Representation>());
  nb::enum_<Selection::Method>(m, "Method", nb::is_arithmetic())
      .value("sample", Selection::Method::kSample)
      .value("blocks", Selection::Method::kBlocks);
  nb::class_<Selection>(m, "Selection")
      .def(nb::init<Maybe<int64_t>, Maybe<double>, Maybe<int64_t>, Maybe<int64_t>, bool, bool,
                    Maybe<double>, Maybe<Selection::Method>>())
      .def_static("prefill", [](double mass) -> Selection { return Prefill{mass}; });
  nb::class_<AttentionOptions>(m, "AttentionOptions")
      .def(nb::init<Maybe<Selection>, Maybe<double>, Maybe<double>, Maybe<TensorView>,
                    std::vector<int64_t>, bool, Maybe<TensorView>, Maybe<TensorView>, bool, bool,
                    bool>());
  nb::class_<Items>(m, "Items")
      .def(nb::init<std::vector<const Sequence*>, std::vector<int64_t>, std::vector<int64_t>,
                    std::vector<Maybe<Selection>>, std::vector<Maybe<int64_t>>>());
  nb::class_<Cut>(m, "Cut").def(nb::init<Sequence, Maybe<int64_t>>());
  nb::class_<Tls>(m, "Tls").def(nb::init<std::string, std::string, std::string, std::string>());
  nb::class_<SequenceFilter>(m, "SequenceFilter")
      .def(nb::init<std::vector<std::string>, Maybe<std::string>, Maybe<std::string>,
                    Maybe<double>>());
}

void BindResults(nb::module_& m) {
  nb::class_<Stored>(m, "Handle").def("__str__", [](const Stored& stored) {
    return stored.handle == nullptr ? "" : *stored.handle;
  });
  nb::class_<Tensor>(m, "Tensor", nb::type_slots(kTensorSlots))
      .def_prop_ro("dtype", [](const Tensor& tensor) { return NameOf(tensor.dtype); })
      .def_ro("shape", &Tensor::shape)
      .def_prop_ro("handle", [](const Tensor& tensor) { return Stored{tensor.handle}; })
      .def("reshape", [](const Tensor& stored, Shape shape) {
        return Tensor{stored.dtype, std::move(shape), {}, stored.handle};
      });
  nb::class_<CacheInfo>(m, "CacheInfo")
      .def_ro("name", &CacheInfo::name)
      .def_ro("spec", &CacheInfo::spec)
      .def_ro("sequences", &CacheInfo::sequences)
      .def_ro("bytes_per_token", &CacheInfo::bytes_per_token)
      .def_ro("host_bytes_per_token", &CacheInfo::host_bytes_per_token)
      .def_ro("channel_scales", &CacheInfo::channel_scales);
  nb::class_<SequenceInfo>(m, "SequenceInfo")
      .def_ro("cache", &SequenceInfo::cache)
      .def_ro("lengths", &SequenceInfo::lengths)
      .def_ro("lease_seconds", &SequenceInfo::lease_seconds)
      .def_ro("reserved", &SequenceInfo::reserved);
  nb::class_<SequenceSummary>(m, "SequenceSummary")
      .def_ro("id", &SequenceSummary::id)
      .def_ro("node", &SequenceSummary::node)
      .def_ro("tenant", &SequenceSummary::tenant)
      .def_ro("cache", &SequenceSummary::cache)
      .def_ro("tokens", &SequenceSummary::tokens)
      .def_ro("reserved", &SequenceSummary::reserved)
      .def_ro("idle_seconds", &SequenceSummary::idle_seconds)
      .def_ro("lease_seconds", &SequenceSummary::lease_seconds);
  nb::class_<ServerStatus>(m, "ServerStatus")
      .def_ro("version", &ServerStatus::version)
      .def_ro("device", &ServerStatus::device)
      .def_ro("device_name", &ServerStatus::device_name)
      .def_ro("total_bytes", &ServerStatus::total_bytes)
      .def_ro("free_bytes", &ServerStatus::free_bytes)
      .def_ro("pages_in_use", &ServerStatus::pages_in_use)
      .def_ro("caches", &ServerStatus::caches)
      .def_ro("sequences", &ServerStatus::sequences)
      .def_ro("host_total_bytes", &ServerStatus::host_total_bytes)
      .def_ro("host_free_bytes", &ServerStatus::host_free_bytes)
      .def_ro("draining", &ServerStatus::draining)
      .def_ro("allocated_bytes", &ServerStatus::allocated_bytes)
      .def_ro("compute_seconds", &ServerStatus::compute_seconds)
      .def_ro("sparse_read_bytes", &ServerStatus::sparse_read_bytes)
      .def_ro("sparse_dense_bytes", &ServerStatus::sparse_dense_bytes);
  nb::class_<Node>(m, "Node")
      .def_ro("address", &Node::address)
      .def_ro("status", &Node::status)
      .def_ro("error", &Node::error);
  nb::class_<AttentionResult>(m, "AttentionResult")
      .def_ro("output", &AttentionResult::output)
      .def_ro("lse", &AttentionResult::lse)
      .def_ro("blocks", &AttentionResult::blocks)
      .def_ro("bytes_read", &AttentionResult::bytes_read)
      .def_ro("dense_bytes", &AttentionResult::dense_bytes)
      .def_ro("compute_seconds", &AttentionResult::compute_seconds)
      .def_ro("mass", &AttentionResult::mass)
      .def_ro("bytes_fetched", &AttentionResult::bytes_fetched)
      .def_ro("tokens", &AttentionResult::tokens)
      .def_ro("weights", &AttentionResult::weights);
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
}

void BindClient(nb::module_& m) {
  nb::class_<Sequence>(m, "Sequence")
      .def_prop_ro("handle", &Sequence::handle)
      .def_prop_ro("node", &Sequence::node)
      .def_prop_ro("draining", &Sequence::draining)
      .def("describe", Blocking(&Sequence::Describe))
      .def("length", Blocking(&Sequence::Length))
      .def("fork", Blocking(&Sequence::Fork))
      .def("truncate", Blocking(&Sequence::Truncate))
      .def("reserve", Blocking(&Sequence::Reserve))
      .def("renew", Blocking(&Sequence::Renew))
      .def("release", Blocking(&Sequence::Release))
      .def("save", Blocking(&Sequence::Save))
      .def("move", Blocking(&Sequence::Move))
      .def("read", Blocking(&Sequence::Read))
      .def("read_representations", Blocking(&Sequence::ReadRepresentations));
  nb::class_<Cache>(m, "Cache")
      .def_prop_ro("name", &Cache::name)
      .def_prop_ro("spec", &Cache::spec)
      .def("describe", Blocking(&Cache::Describe))
      .def("create_sequences", Blocking(&Cache::CreateSequences))
      .def("adopt_sequence", Blocking(&Cache::AdoptSequence))
      .def("load_sequence", Blocking(&Cache::LoadSequence))
      .def("append", OnBatch(&Cache::Append))
      .def("attend", OnBatch(&Cache::Attend))
      .def("step", OnBatch(&Cache::Step))
      .def("score", OnBatch(&Cache::Score))
      .def("append_async", OnBatch(&Cache::AppendAsync))
      .def("attend_async", OnBatch(&Cache::AttendAsync))
      .def("step_async", OnBatch(&Cache::StepAsync));
  BindFuture<AppendFuture>(m, "AppendFuture");
  BindFuture<AttentionFuture>(m, "AttentionFuture");
  nb::class_<Remote>(m, "RemotePages").doc() = "One layer's pages on a server.";
  nb::class_<Client>(m, "Client")
      .def("allocate_pages",
           [](const Client& self, const paged::PageSpec& spec, int64_t count,
              const Maybe<TensorView>& scales) {
             return Remote{Wait([&] { return self.AllocatePages(spec, count, scales); })};
           })
      .def("check", Blocking(&Client::Check))
      .def("declare_cache", Blocking(&Client::DeclareCache))
      .def("open_cache", Blocking(&Client::OpenCache))
      .def("list_caches", Blocking(&Client::ListCaches))
      .def("delete_cache", Blocking(&Client::DeleteCache))
      .def("fork", Blocking(&Client::Fork))
      .def("truncate", Blocking(&Client::Truncate))
      .def("reserve", Blocking(&Client::Reserve))
      .def("release", Blocking(&Client::Release))
      .def("status", Blocking(&Client::Status))
      .def("nodes", Blocking(&Client::Nodes))
      .def("list_sequences", Blocking(&Client::ListSequences))
      .def("evict", Blocking(&Client::Evict))
      .def("drain", Blocking(&Client::Drain))
      .def("ops", Blocking(&Client::ops))
      .def("close", &Client::Close, nb::call_guard<WithoutGil>());
  m.def("connect", Connect);
}

}  // namespace
}  // namespace winnow::python

NB_MODULE(_native, m) {
  // Objects that a program still holds when it exits are no leak.
  nanobind::set_leak_warnings(false);
  // As in winnow/flags.cc. grpcio and PyTorch have their own copies of Abseil.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  winnow::python::BindOptions(m);
  winnow::python::BindResults(m);
  winnow::python::BindOperators(m);
  winnow::python::BindClient(m);
  m.def("write_atomically", winnow::python::WriteAtomically);
}
