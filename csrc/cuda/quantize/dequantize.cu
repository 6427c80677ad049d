#include <cuda_fp8.h>

#include "core/params/quantize.h"
#include "cuda/backend.h"
#include "cuda/chunk.cuh"
#include "cuda/launch.cuh"

namespace jq::cuda {
namespace {

constexpr int kThreads = 256;

__device__ __forceinline__ float decode(DType dtype, uint8_t code, int32_t zero_point) {
  if (dtype == DType::kFp8) return __half2float(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3));
  return zero_point ? float(int8_t(code) - int64_t{zero_point}) : float(int32_t{int8_t(code)});
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const DequantizeParams p, const Release release) {
  begin_kernel(release);
  const int64_t chunks_per_row = ceil_div<int64_t>(p.columns, kChunk);
  const int64_t chunk = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t row = chunk / chunks_per_row;
  if (row >= p.rows) return;
  const Window<false> window = {int(chunk - row * chunks_per_row) * kChunk, 0, int(p.columns)};
  const Codes codes = window.load(p.codes.row<uint8_t>(row));

  int64_t group = p.grouping.group_of_column(window.column);
  int64_t group_end = group * p.grouping.group_columns;
  group += p.grouping.first_group_of_row(row);
  float scale = 0.0f;
  int32_t zero_point = 0;
  Floats values;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if (window.has(i) && window.column + i >= group_end) {
      scale = p.scale[group];
      if (p.zero_point) zero_point = p.zero_point[group];
      group_end += p.grouping.group_columns;
      ++group;
    }
    values[i] = decode(p.codes.dtype, codes.words[i / 4] >> (i % 4 * 8), zero_point) * scale;
  }
  window.store(p.out.row<T>(row), round_to<T>(values));
}

}  // namespace

template <>
Status CudaBackend::run(const DequantizeParams& p) const {
  if (p.codes.dtype != DType::kInt8 && p.codes.dtype != DType::kFp8) no_kernel_for("dtype");
  Queue queue;
  JQ_TRY(make_queue(stream_, queue, release_));
  const auto kernel = with_float_type(p.out.dtype, []<class T>(T) { return dequantize_kernel<T>; });
  const int64_t chunks = p.rows * ceil_div<int64_t>(p.columns, kChunk);
  return launch(kernel, {ceil_div<int64_t>(chunks, kThreads), kThreads}, queue, p, queue.release);
}

}  // namespace jq::cuda
