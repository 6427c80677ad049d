// Aligns the operands of a product where they need it, and runs the plan.
#include "cuda/backend.h"
#include "cuda/chunk.cuh"
#include "cuda/launch.cuh"
#include "cuda/matmul/plan.h"

namespace jq::cuda {
namespace {

constexpr int kRowsPerBlock = 4, kRowThreads = 64;

// Copies the first `a_rows` rows of `a`, and then `b_rows` of `b`, into their scratch arrays.
__global__ void align_operands(const MatmulParams p, const int64_t a_rows, const int64_t b_rows) {
  begin_kernel(/*releases_early=*/true);
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.y;
  if (row >= a_rows + b_rows) return;
  const uint8_t* source = row < a_rows
                              ? p.a.row<uint8_t>(row)
                              : p.b.row<uint8_t>(row - a_rows) + p.stack.read() * p.b_matrix_stride;
  uint8_t* target =
      row < a_rows ? p.a_scratch.row<uint8_t>(row) : p.b_scratch.row<uint8_t>(row - a_rows);
#pragma unroll 1
  for (int column = threadIdx.x * kChunk; column < int(p.k); column += kRowThreads * kChunk) {
    store_whole<Codes>(target + column, Window<false>{column, 0, int(p.k)}.load_part(source));
  }
}

bool feeds_tensor_cores(const Matrix& operand, int64_t rows, int64_t k) {
  if (k == 0) return true;
  return is_aligned(operand.data, kOperandAlignment) &&
         (rows == 1 || (operand.stride >= k && operand.stride % kOperandAlignment == 0));
}

Status align(MatmulParams& p, const Queue& queue) {
  const int64_t a_rows = feeds_tensor_cores(p.a, p.m, p.k) ? 0 : p.m;
  const int64_t b_rows = feeds_tensor_cores(p.b, p.n * p.stack.size, p.k) ? 0 : p.n;
  if (a_rows + b_rows == 0) return {};
  JQ_REQUIRE((!a_rows || p.a_scratch.data) && (!b_rows || p.b_scratch.data),
             "the rows of an operand are not aligned to 16 bytes, and it has no scratch array");

  const Grid grid = {ceil_div<int64_t>(a_rows + b_rows, kRowsPerBlock),
                     dim3(kRowThreads, kRowsPerBlock)};
  JQ_TRY(launch(align_operands, grid, queue.before_our_kernel(), p, a_rows, b_rows));
  p.b_is_ready = !b_rows;
  if (a_rows) p.a = p.a_scratch;
  if (b_rows) {
    p.b = p.b_scratch;
    p.b_matrix_stride = 0;
  }
  return {};
}

}  // namespace

Status CudaBackend::matmul(const MatmulParams& params, std::string_view forced_plan) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, releases_early_));
  MatmulPlan plan = choose_plan(params, queue.device);
  if (!forced_plan.empty()) JQ_TRY(parse_plan(forced_plan, plan));
  JQ_REQUIRE(plan.kernel == MatmulPlan::kPortable || (queue.device.hopper() && params.k > 0),
             "the plan needs Hopper, and a K above 0");

  MatmulParams p = params;
  JQ_TRY(align(p, queue));
  switch (plan.kernel) {
    case MatmulPlan::kStreaming: return run_streaming(p, plan, queue);
    case MatmulPlan::kPersistent: return run_persistent(p, plan, queue);
    default: return run_portable(p, plan, queue);
  }
}

Status describe_matmul(const MatmulParams& params, std::string& plan) {
  Queue queue;
  JQ_TRY(make_queue(nullptr, queue));
  plan = to_text(choose_plan(params, queue.device));
  return {};
}

}  // namespace jq::cuda
