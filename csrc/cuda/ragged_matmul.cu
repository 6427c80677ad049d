// A product whose groups of rows each meet their own expert's matrix.
#include <algorithm>

#include "cuda/backend.h"
#include "cuda/chunk.cuh"
#include "cuda/launch.cuh"
#include "cuda/matmul/dispatch.h"
#include "cuda/matmul/write_schedule.cuh"

namespace jq::cuda {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;

// The first block writes the schedule, and all of them clear the rows past the last group.
template <class T>
__global__ void __launch_bounds__(kThreads)
    schedule_groups(const RaggedMatmulParams p, const Schedule schedule) {
  begin_kernel(Release::kAfterWait);
  const int rows = p.product.m, columns = p.product.n;
  ScheduleWriter<kThreads> writer(schedule);
  const int end = for_each_group<kThreads>(
      p.experts, rows, [&](int expert) { return p.group_sizes.read(expert); },
      [&](Group group) {
        if (blockIdx.x == 0) writer.add(group);
      });
  if (blockIdx.x == 0) writer.finish();

  const int warp = blockIdx.x * kWarps + threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  for (int64_t row = int64_t{end} + warp; row < rows; row += gridDim.x * kWarps) {
    for (int column = lane * kChunk; column < columns; column += kWarpSize * kChunk) {
      Window<false>{column, 0, columns}.store(p.product.out.row<T>(row), Chunk<T>{});
    }
  }
}

}  // namespace

Status CudaBackend::ragged_matmul(const RaggedMatmulParams& p, std::string_view forced_plan) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  Ragged<PlainProduct> product = {{{p.product}}, p.experts, Schedule::in(p.schedule)};
  MatmulPlan plan;
  JQ_TRY(plan_product(product, forced_plan, queue.device, plan));

  const int64_t blocks = ceil_div<int64_t>(p.product.m, kWarps);
  const Grid grid = {std::min<int64_t>(blocks, queue.device.multiprocessors), kThreads};
  const bool wide = p.product.out.dtype == DType::kFloat32;
  JQ_TRY(launch(wide ? schedule_groups<float> : schedule_groups<half>, grid,
                queue.before_our_kernel(), p, product.schedule));
  product.parts[0].b_is_ready = false;
  return run_product(product, plan, queue);
}

}  // namespace jq::cuda
