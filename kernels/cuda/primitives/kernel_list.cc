#include "kernels/cuda/primitives/kernel_list.h"

#include <span>
#include <tuple>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/container/node_hash_map.h"
#include "absl/synchronization/mutex.h"

namespace winnow::cuda {

class KernelList::Graph {
 public:
  explicit Graph(std::span<const Entry> entries) {
    cudaGraphCreate(&graph_, 0);
    for (size_t i = 0; i < entries.size(); ++i) {
      cudaGraphAddKernelNode(&nodes_[i], graph_, nullptr, 0, &entries[i].kernel);
      if (i == 0) continue;
      cudaGraphEdgeData edge = {};
      if (entries[i].overlap) {
        edge.from_port = cudaGraphKernelNodePortProgrammatic;
        edge.type = cudaGraphDependencyTypeProgrammatic;
      }
      cudaGraphAddDependencies(graph_, &nodes_[i - 1], &nodes_[i], &edge, 1);
    }
    if (cudaPeekAtLastError() == cudaSuccess) cudaGraphInstantiate(&executable_, graph_);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  // CUDA lets launches that are in flight end.
  ~Graph() {
    if (executable_ != nullptr) cudaGraphExecDestroy(executable_);
    cudaGraphDestroy(graph_);
  }

  // Launches that were enqueued earlier keep their own arguments.
  bool Launch(std::span<const Entry> entries, cudaStream_t stream) {
    bool good = executable_ != nullptr;
    for (size_t i = 0; good && i < entries.size(); ++i) {
      good = cudaGraphExecKernelNodeSetParams(executable_, nodes_[i], &entries[i].kernel) ==
             cudaSuccess;
    }
    return good && cudaGraphLaunch(executable_, stream) == cudaSuccess;
  }

 private:
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
  std::array<cudaGraphNode_t, kMostKernels> nodes_{};
};

void KernelList::Launch() {
  // A graph never runs beside itself, so each stream has its own.
  using Kernels = absl::InlinedVector<std::pair<void*, bool>, kMostKernels>;
  using Key = std::tuple<int, cudaStream_t, Kernels>;
  constexpr size_t kMostGraphs = 256;
  static absl::Mutex mutex(absl::kConstInit);
  static auto* const kGraphs = new absl::node_hash_map<Key, Graph>;

  const std::span<const Entry> entries = std::span(entries_).first(std::exchange(count_, 0));
  if (entries.empty()) return;
  Key key = {0, stream_, {}};
  cudaGetDevice(&std::get<int>(key));
  for (const Entry& entry : entries) {
    std::get<Kernels>(key).emplace_back(entry.kernel.func, entry.overlap);
  }
  absl::MutexLock lock(&mutex);
  if (kGraphs->size() == kMostGraphs) kGraphs->clear();
  if (!kGraphs->try_emplace(key, entries).first->second.Launch(entries, stream_)) {
    kGraphs->erase(key);
  }
}

}  // namespace winnow::cuda
