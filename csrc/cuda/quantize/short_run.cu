// A static scale for a few thousand contiguous values. The whole cost is latency, and the row
// kernel spends a tenth of it on finding each thread's place.
#include "cuda/launch.cuh"
#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/kernels.h"

namespace jq::cuda {
namespace {

constexpr int kThreads = 128;

template <class T, Rule kRule>
__global__ void short_run_kernel(const Chunk<T>* x, const float* scale, Codes* codes,
                                 const unsigned chunks, const Release release) {
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  begin_kernel(release);
  const float given = *scale;
  Chunk<T> values[] = {x[min(index, chunks - 1)]};
  keep_packed(values);  // keeps the compiler from delaying this load until the scale has come
  Codes own;
  with_encoder<T>({.rule = kRule}, static_scaler(given, 0),
                  [&](auto encode) { own = encode(widen(values[0])); });
  if (index < chunks) codes[index] = own;
}

}  // namespace

bool is_short_run(const QuantizeParams& p, const Device& device) {
  return is_static(p.rule) && !p.zero_point && p.producer == Producer::kPlain && !p.transposed &&
         p.rows == 1 && p.grouping.count == 1 && p.columns > 0 && p.columns % kChunk == 0 &&
         p.columns <= device.multiprocessors * kThreads * kChunk && is_aligned(p.x.data, 16) &&
         is_aligned(p.codes.data, kChunk);
}

Status quantize_short_run(const QuantizeParams& p, const Queue& queue) {
  const unsigned chunks = p.columns / kChunk;
  return with_float_type(p.x.dtype, [&]<class T>(T) {
    return launch(is_fp8(p.rule) ? short_run_kernel<T, Rule::kFp8Static>
                                 : short_run_kernel<T, Rule::kInt8Static>,
                  {ceil_div<int64_t>(chunks, kThreads), kThreads}, queue,
                  p.x.row<const Chunk<T>>(0), p.scale, p.codes.row<Codes>(0), chunks,
                  queue.release);
  });
}

}  // namespace jq::cuda
