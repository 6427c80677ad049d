// A gated layer's activation as a step of its own, for products that do not end with it.
#include "cuda/activations.cuh"
#include "cuda/backend.h"
#include "cuda/launch.cuh"

namespace jq::cuda {
namespace {

constexpr int kThreads = 128;  // each takes one chunk of the block's row

template <class T>
__global__ void __launch_bounds__(kThreads)
    gated_activation_kernel(const GatedActivationParams p, const unsigned blocks_across,
                            const Release release) {
  begin_kernel(release);
  const int64_t row = blockIdx.x / blocks_across;
  const int column = (blockIdx.x % blocks_across * kThreads + threadIdx.x) * kChunk;
  const Window<false> window = {column, 0, int(p.columns)};
  const Chunk<T> gate = window.load(p.gate.row<T>(row)), up = window.load(p.up.row<T>(row));
  window.store(p.out.row<T>(row), activate_mul(p.activation, gate, up));
}

}  // namespace

template <>
Status CudaBackend::run(const GatedActivationParams& p) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  const int64_t blocks_across = ceil_div<int64_t>(p.columns, kThreads * kChunk);
  const Grid grid = {p.rows * blocks_across, kThreads};
  return with_float_type(p.out.dtype, [&]<class T>(T) {
    return launch(gated_activation_kernel<T>, grid, queue, p, unsigned(blocks_across),
                  queue.release);
  });
}

}  // namespace jq::cuda
