// Enqueues the operators' kernels on a stream of PyTorch's, so that they are timed exactly as their
// peers are. rig_operators.py calls this through ctypes.
#include <cmath>

#include "kernels/cuda/operators/run.h"

namespace winnow::rig {

// These two are mirrored there.
struct Rows {
  Pattern pattern;
  int64_t count;
};

struct Call {
  void* stream;
  int dtype;
  void* a;
  void* b;
  void* c;
  void* result;

  DType type() const { return static_cast<DType>(dtype); }
  void Run(const auto& params) const {
    static const cuda::DeviceLimits kLimits = cuda::LimitsOf(0);
    cuda::Run(params, {static_cast<cudaStream_t>(stream), kLimits});
  }
};

static SoftmaxRows DenseRows(int rows, int height, int width, bool causal, bool log) {
  return {.part = {0, rows}, .width = width, .height = height, .causal = causal, .log = log};
}

extern "C" {

// The call's b and c are the offsets of scores and of results.
void RunTopK(const Call* call, int* indices, void* scratch, int rows, int length, int k) {
  call->Run(TopKParams{.dtype = call->type(),
                       .scores = call->a,
                       .offsets = static_cast<int*>(call->b),
                       .result_offsets = static_cast<int*>(call->c),
                       .values = call->result,
                       .indices = indices,
                       .scratch = scratch,
                       .segments = rows,
                       .results = rows * k,
                       .count = rows * length,
                       .longest = length});
}

int64_t TopKScratchBytes(int rows, int length) {
  return TopKParams{.count = rows * length, .longest = length}.scratch_bytes();
}

void RunSddmm(const Call* call, const Rows* rows, int dim, int picks) {
  call->Run(SddmmParams{{0, rows->count},
                        rows->pattern,
                        call->type(),
                        call->a,
                        call->b,
                        {call->result, call->type()},
                        dim,
                        picks});
}

void RunSpmm(const Call* call, const Rows* rows, int dim) {
  call->Run(SpmmParams{{0, rows->count},
                       rows->pattern,
                       call->type(),
                       {call->a, call->type()},
                       {},
                       call->b,
                       {call->result, call->type()},
                       dim});
}

// For a sorted pattern.
void RunAttention(const Call* call, const Rows* rows, int length, int dim, int pairs, bool tiled) {
  call->Run(SparseAttentionParams{{0, rows->count},
                                  rows->pattern,
                                  {.queries = length, .keys = length},
                                  call->type(),
                                  call->a,
                                  call->b,
                                  call->c,
                                  call->result,
                                  dim,
                                  dim,
                                  1 / std::sqrt(dim),
                                  pairs / static_cast<double>(rows->count * length),
                                  tiled});
}

void RunSoftmax(const Call* call, int rows, int height, int width, bool causal, bool log) {
  call->Run(SoftmaxParams{DenseRows(rows, height, width, causal, log),
                          {call->a, call->type()},
                          {call->result, call->type()}});
}

void RunSoftmaxBackward(const Call* call, int rows, int height, int width, bool causal, bool log) {
  call->Run(SoftmaxBackwardParams{DenseRows(rows, height, width, causal, log), call->type(),
                                  call->a, call->b, call->result});
}

void RunBlockMatmul(const Call* call, const Rows* lines, int rows, int inputs, int block) {
  call->Run(BlockMatmulParams{{0, CeilDiv(rows, BlockMatmulParams::kTileRows) * lines->count},
                              lines->pattern,
                              call->type(),
                              call->a,
                              call->b,
                              call->result,
                              rows,
                              inputs,
                              static_cast<int>(lines->count),
                              block,
                              block});
}
}

}  // namespace winnow::rig
