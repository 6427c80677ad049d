// Aligns the operands of a product where they need it, and runs the plan.
#include <algorithm>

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

// `a` is left alone unless `with_a`.
Status align(MatmulParams& p, bool with_a, const Queue& queue) {
  const int64_t a_rows = !with_a || feeds_tensor_cores(p.a, p.m, p.k) ? 0 : p.m;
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

template <class Product>
Status run_plan(const Product& product, const MatmulPlan& plan, const Queue& queue) {
  switch (plan.kernel) {
    case MatmulPlan::kPortable: return run_portable(product, plan, queue);
    case MatmulPlan::kHopper:
      switch (math_of(product.parts[0])) {
        case Math::kInt8: return run_hopper<Math::kInt8>(product, plan, queue);
        case Math::kFp8: return run_hopper<Math::kFp8>(product, plan, queue);
        case Math::kFp8Fast: return run_hopper<Math::kFp8Fast>(product, plan, queue);
        case Math::kFp8Block: return run_hopper<Math::kFp8Block>(product, plan, queue);
      }
  }
  no_kernel_for("plan");
}

template <class Product>
Status run_product(Product product, std::string_view forced_plan, const Queue& queue) {
  MatmulParams& first = product.parts[0];
  with_float_type(first.out.dtype, [](auto) {});  // kernels cannot refuse another
  MatmulPlan plan = choose_plan(first, Product::kParts, queue.device);
  if (!forced_plan.empty()) JQ_TRY(parse_plan(forced_plan, plan));
  JQ_REQUIRE(plan.kernel == MatmulPlan::kPortable || (queue.device.hopper() && first.k > 0),
             "the plan needs Hopper, and a K above 0");
  // Kernels take `a`, and all else that the parts share, from the first.
  for (MatmulParams& part : product.parts) JQ_TRY(align(part, &part == &first, queue));
  first.b_is_ready = std::ranges::all_of(product.parts, &MatmulParams::b_is_ready);
  return run_plan(product, plan, queue);
}

}  // namespace

Status CudaBackend::matmul(const MatmulParams& params, std::string_view plan) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, releases_early_));
  return run_product(PlainProduct{{params}}, plan, queue);
}

Status CudaBackend::gated_matmul(const GatedMatmulParams& params, std::string_view plan) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, releases_early_));
  return run_product(GatedProduct{{params.gate, params.up}, params.activation}, plan, queue);
}

Status describe_matmul(const MatmulParams& params, std::string& plan) {
  Queue queue;
  JQ_TRY(make_queue(nullptr, queue));
  plan = to_text(choose_plan(params, PlainProduct::kParts, queue.device));
  return {};
}

}  // namespace jq::cuda
