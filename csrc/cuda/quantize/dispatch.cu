// Chooses the kernels for a quantisation, and runs them in one pass or two.
#include "cuda/backend.h"
#include "cuda/launch.cuh"
#include "cuda/quantize/kernels.h"

namespace jq::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void clear_ranges(const QuantizeParams p) {
  begin_kernel(Release::kAfterWait);
  const int64_t group = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (group >= p.grouping.count) return;
  p.scale[group] = empty_range().high;
  if (p.zero_point) p.zero_point[group] = __float_as_int(empty_range().low);
}

__global__ void scales_from_ranges(const QuantizeParams p, const Release release) {
  begin_kernel(release);
  const int64_t group = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (group < p.grouping.count) p.store_scaler(group, p.load_scaler(group));
}

// Contiguous rows that share one scale are one long row, whose width suits the kernel better.
QuantizeParams join_rows(QuantizeParams p) {
  const int64_t size = p.rows * p.columns;
  if (p.grouping.count == 1 && p.producer == Producer::kPlain && !p.transposed &&
      p.x.stride == p.columns && p.codes.stride == p.columns && size > 0 && size < (1 << 30)) {
    p.rows = 1;
    p.columns = p.x.stride = p.codes.stride = size;
    p.grouping = {.group_columns = size};
  }
  return p;
}

}  // namespace

template <>
Status CudaBackend::run(const QuantizeParams& params) const {
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  QuantizeParams p = join_rows(params);
  const bool empty = p.rows == 0 || p.columns == 0;
  const bool tiles = tiles_serve(p);
  const auto run_pass = [&](Pass pass, const Queue& on) {
    return empty ? Status{} : (tiles ? quantize_tiles : quantize_rows)(p, pass, on);
  };

  if (is_short_run(p, queue.device)) return quantize_short_run(p, queue);
  if (strips_serve(p, queue.device)) return quantize_strips(p, queue);
  if (is_static(p.rule)) return run_pass(Pass::kEncode, queue);

  const Grid over_groups = {ceil_div<int64_t>(p.grouping.count, kThreads), kThreads};
  if (p.measures()) {
    if (!empty && (tiles ? tiles_fit_one_pass(p) : rows_fit_one_pass(p, queue.device))) {
      return run_pass(Pass::kWhole, queue);
    }
    JQ_TRY(launch(clear_ranges, over_groups, queue.before_our_kernel(), p));
    JQ_TRY(run_pass(Pass::kMeasure, queue.before_our_kernel()));
    p.given_high = p.scale;
    p.given_low = reinterpret_cast<const float*>(p.zero_point);
  }
  JQ_TRY(run_pass(Pass::kEncode, queue.before_our_kernel()));
  return launch(scales_from_ranges, over_groups, queue, p, queue.release);
}

}  // namespace jq::cuda
