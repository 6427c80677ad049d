// Aligns the operands of a product where they need it, and runs the plan.
#include "cuda/matmul/dispatch.h"

#include <algorithm>

#include "core/params/activations.h"
#include "cuda/backend.h"
#include "cuda/chunk.cuh"
#include "cuda/launch.cuh"
#include "cuda/matmul/cost_model.h"

namespace jq::cuda {
namespace {

constexpr int kRowsPerBlock = 4, kRowThreads = 64;

// Copies the first `a_rows` rows of `a`, and then `b_rows` of `b`, into their scratch arrays.
// `schedule` is empty for a dense product.
__global__ void align_operands(const MatmulParams p, const int experts, const Schedule schedule,
                               const int64_t a_rows, const int64_t b_rows) {
  begin_kernel(Release::kAfterWait);
  const int64_t row = int64_t{blockIdx.x} * kRowsPerBlock + threadIdx.y;
  if (row >= a_rows + b_rows) return;
  const uint8_t* source = p.a.row<uint8_t>(row);
  uint8_t* target = p.a_scratch.row<uint8_t>(row);
  if (const int64_t b_row = row - a_rows; b_row >= 0) {
    const int expert = schedule.count ? b_row / p.n : 0;
    if (schedule.count && !schedule.uses(expert)) return;
    source = p.b.row<uint8_t>(b_row - expert * p.n) +
             (p.stack.read() * experts + expert) * p.b_matrix_stride;
    target = p.b_scratch.row<uint8_t>(b_row);
  }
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

// Kernels take `a`, and all else that the parts share, from the first part.
template <class Product>
Status align(Product& product, int part, const Queue& queue) {
  MatmulParams& p = product.parts[part];
  const int64_t layer_rows = p.n * (kIsRagged<Product> ? product.experts : 1);
  const int64_t a_rows = part > 0 || feeds_tensor_cores(p.a, p.m, p.k) ? 0 : p.m;
  const int64_t b_rows = feeds_tensor_cores(p.b, layer_rows * p.stack.size, p.k) ? 0 : layer_rows;
  if (a_rows + b_rows == 0) return {};
  JQ_REQUIRE((!a_rows || p.a_scratch.data) && (!b_rows || p.b_scratch.data),
             "the rows of an operand are not aligned to 16 bytes, and it has no scratch array");

  Schedule schedule = {};
  if constexpr (kIsRagged<Product>) {
    schedule = product.schedule;
    product.copied[part] = b_rows;
  }
  const Grid grid = {ceil_div<int64_t>(a_rows + b_rows, kRowsPerBlock),
                     dim3(kRowThreads, kRowsPerBlock)};
  JQ_TRY(launch(align_operands, grid, queue.before_our_kernel(), p, int{product.experts}, schedule,
                a_rows, b_rows));
  p.b_is_ready = !b_rows;
  if (a_rows) p.a = p.a_scratch;
  if (b_rows) {
    p.b = p.b_scratch;
    p.b_matrix_stride = kIsRagged<Product> ? p.n * p.b.stride : 0;
  }
  return {};
}

template <class Product>
Status run_plan(const Product& product, const MatmulPlan& plan, const Queue& queue) {
  switch (plan.kernel) {
    case MatmulPlan::kPortable:
      if constexpr (!kQuantizes<Product>) return run_portable(product, plan, queue);
      break;
    case MatmulPlan::kHopper:
      switch (math_of(product.parts[0])) {
        case Math::kInt8: return run_hopper<Math::kInt8>(product, plan, queue);
        case Math::kFp8: return run_hopper<Math::kFp8>(product, plan, queue);
        case Math::kFp8Block:
          if constexpr (!kQuantizes<Product>)
            return run_hopper<Math::kFp8Block>(product, plan, queue);
          break;
        case Math::kFp8Fast:
          if constexpr (kKindOf<Product> == ProductKind::kDense)
            return run_hopper<Math::kFp8Fast>(product, plan, queue);
      }
  }
  no_kernel_for("plan");
}

// What few_rows.cuh requires of its input.
bool is_in_whole_chunks(const MatmulParams& p) {
  return size_of(p.x.dtype) == 2 && p.x.rows_aligned(16) && p.k % kChunk == 0;
}

template <class Product>
Status plan_and_run(Product product, std::string_view forced_plan, const Queue& queue) {
  MatmulPlan plan;
  JQ_TRY(plan_product(product, forced_plan, queue.device, plan));
  if (MatmulParams& first = product.parts[0]; needs_quantizer(first)) {
    if constexpr (!kIsSegmented<Product>) {
      if (is_in_whole_chunks(first) &&
          gains_by_quantizing(Problem::of(product), plan, queue.device)) {
        return run_product(Quantizing<Product>{product}, plan, queue);
      }
    }
    JQ_TRY(quantize_activations(CudaBackend(queue.stream, queue.release), first));
    for (MatmulParams& part : product.parts) part.b_is_ready = first.b_is_ready;
  }
  return run_product(product, plan, queue);
}

}  // namespace

template <class Product>
Status plan_product(Product& product, std::string_view forced, const Device& device,
                    MatmulPlan& plan) {
  MatmulParams& first = product.parts[0];
  with_float_type(first.out.dtype, [](auto) {});  // kernels cannot refuse another
  // Experts always get promoted sums, which saves compiling a third more kernels for them.
  if (kKindOf<Product> != ProductKind::kDense) first.fast_accum = false;
  plan = choose_plan(Problem::of(product), device);
  if (!forced.empty()) JQ_TRY(parse_plan(forced, plan));
  JQ_REQUIRE(plan.kernel == MatmulPlan::kPortable || (device.hopper() && first.k > 0),
             "the plan needs Hopper, and a K above 0");
  if constexpr (kIsRagged<Product>) {
    JQ_REQUIRE(plan.m >= Schedule::kLeastTileRows, "the plan's tile has too few rows");
    product.schedule.tile_rows = plan.m;
  }
  return {};
}

template <class Product>
Status run_product(Product product, const MatmulPlan& plan, const Queue& queue) {
  for (int part = 0; part < Product::kParts; ++part) JQ_TRY(align(product, part, queue));
  product.parts[0].b_is_ready = std::ranges::all_of(product.parts, &MatmulParams::b_is_ready);
  return run_plan(product, plan, queue);
}

template Status plan_product(Ragged<PlainProduct>&, std::string_view, const Device&, MatmulPlan&);
template Status plan_product(Ragged<GatedProduct>&, std::string_view, const Device&, MatmulPlan&);
template Status run_product(Ragged<PlainProduct>, const MatmulPlan&, const Queue&);
template Status run_product(Ragged<GatedProduct>, const MatmulPlan&, const Queue&);

Status CudaBackend::matmul(const MatmulParams& params, std::string_view plan) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  if (!params.b_in_runs) return plan_and_run(PlainProduct{{params}}, plan, queue);
  const Segments all_of_k = {.all_steps = int(ceil_div<int64_t>(params.k, kTileDepth))};
  return plan_and_run(SegmentedProduct{{{params}}, 1, all_of_k}, plan, queue);
}

Status CudaBackend::segmented_matmul(const SegmentedMatmulParams& p, std::string_view plan) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  return plan_and_run(SegmentedProduct{{{p.product}}, p.experts, p.segments}, plan, queue);
}

Status CudaBackend::gated_matmul(const GatedMatmulParams& params, std::string_view plan) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  return plan_and_run(GatedProduct{{params.gate, params.up}, params.activation}, plan, queue);
}

Status describe_matmul(const MatmulParams& params, std::string& plan) {
  Queue queue;
  JQ_TRY(make_queue(nullptr, queue));
  plan = to_text(choose_plan(Problem::of(PlainProduct{{params}}), queue.device));
  return {};
}

}  // namespace jq::cuda
