// The row kernel: load into registers, produce, measure, encode. The producer and the input dtype
// are template parameters; the grouping and the rule are run-time values.
#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/producers.cuh"
#include "cuda/quantize/range.cuh"
#include "cuda/quantize/row_layout.h"

namespace jq::cuda {
namespace {

// The elements that belong to one thread. A thread past the last row or group has none.
// The grid's x runs along a row, and its y and z down the rows.
template <bool kAligned>
struct Share {
  unsigned row;
  int group;    // along the row
  int part;     // which of its team's blocks this is
  bool leader;  // the first thread of a team in its block
  int first_column, step;
  int begin, end;  // relative to `first_column`

  __device__ Share(const QuantizeParams& p, const RowLayout& layout, bool backwards) {
    const auto order = [=](unsigned index, unsigned count) { return backwards ? count - 1 - index : index; };
    const unsigned block = order(blockIdx.x, gridDim.x);
    row = order(blockIdx.z * gridDim.y + blockIdx.y, gridDim.z * gridDim.y) * blockDim.y + threadIdx.y;

    int lane = threadIdx.x;
    if (layout.lanes <= kWarpSize) {
      group = (block * blockDim.x + lane) >> (31 - __clz(layout.lanes));
      lane &= layout.lanes - 1;
      part = 0;
    } else {
      group = layout.blocks_per_team == layout.blocks_per_row ? 0 : block / layout.blocks_per_team;
      part = block - group * layout.blocks_per_team;
    }

    const bool exists = row < unsigned(p.rows) && group < int(p.grouping.groups_across);
    if (!exists) group = 0;
    row = min(row, unsigned(p.rows) - 1);
    leader = exists && lane == 0;
    step = layout.lanes * kChunk;

    const int width = p.grouping.group_columns, left = group * width;
    begin = -(part * layout.chunks * step + lane * kChunk);
    if (!kAligned) begin += reinterpret_cast<uintptr_t>(p.codes.row<uint8_t>(row) + left) % kChunk;
    first_column = left - begin;
    end = exists ? min(begin + min(width, int(p.columns) - left), layout.chunks * step) : 0;
  }

  __device__ Window<kAligned> window(int chunk) const { return {chunk * step, begin, end}; }

  // Where this thread's windows count from.
  template <class T>
  __device__ T* origin(const Matrix& matrix) const {
    return matrix.row<T>(row) + first_column;
  }

  template <int kCount, class Visit>
  __device__ __forceinline__ void for_each_chunk(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i * step >= end) return;
      visit(i);
    }
  }

  template <class T, int kCount>
  __device__ __forceinline__ void load(const Matrix& matrix, Chunk<T> (&chunks)[kCount]) const {
    const T* source = origin<T>(matrix);
#pragma unroll
    for (Chunk<T>& chunk : chunks) chunk = {};
    for_each_chunk<kCount>([&](int i) { chunks[i] = window(i).load(source); });
  }

  template <class T, int kCount>
  __device__ __forceinline__ void store(const Matrix& matrix, const Chunk<T> (&chunks)[kCount]) const {
    T* target = origin<T>(matrix);
    for_each_chunk<kCount>([&](int i) { window(i).store(target, chunks[i]); });
  }
};

// For a row that is too long for a block or a cluster, each block sums all of it.
template <class T, Producer kProducer>
__device__ float reread_squares(const QuantizeParams& p, int64_t row) {
  float squares = 0.0f;
#pragma unroll 1
  for (int column = threadIdx.x * kChunk; column < p.columns; column += blockDim.x * kChunk) {
    const Window<false> window = {column, 0, int(p.columns)};
    Chunk<T> x = window.load(p.x.row<T>(row));
    if (has_two_inputs(kProducer)) x = combine(x, window.load(p.second.row<T>(row)), Add{});
    squares += sum_of_squares(x);
  }
  return squares;
}

template <Producer kProducer, class T, int kCount, bool kAligned>
__device__ __forceinline__ void normalise(const QuantizeParams& p, const RowLayout& layout,
                                          const Share<kAligned>& share, Chunk<T> (&x)[kCount]) {
  float squares = 0.0f;
  if (kAligned || layout.cluster == layout.blocks_per_row) {
    share.template for_each_chunk<kCount>([&](int i) { squares += sum_of_squares(x[i]); });
  } else {
    squares = reread_squares<T, kProducer>(p, share.row);
  }
  squares = reduce<Sum, Sum>(squares, {layout.threads, layout.cluster});
  const float inverse_rms = 1.0f / sqrtf(squares / float(int(p.columns)) + p.eps);

  const DType dtype = kAligned ? kDTypeOf<T> : p.weight.dtype;
  const FloatVector weight = {static_cast<const char*>(p.weight.data) + int64_t{share.first_column} * size_of(dtype), dtype};
  share.template for_each_chunk<kCount>(
      [&](int i) { x[i] = rms_norm(x[i], inverse_rms, weight, share.window(i)); });
}

template <class T, Producer kProducer, bool kAligned>
__global__ void __launch_bounds__(kMaxRowThreads, sizeof(T) == 4 || !kAligned ? 1 : 2)
    row_kernel(const QuantizeParams p, const RowLayout layout, const Pass pass) {
  constexpr int kCount = max_chunks(kProducer, kDTypeOf<T>);
  // Encoding runs backwards after a measuring pass, which leaves the last rows in L2.
  const Share<kAligned> share(p, layout, pass == Pass::kEncode && p.given_high);
  begin_kernel();

  Chunk<T> x[kCount], second[kCount];
  share.load(p.x, x);
  if (has_two_inputs(kProducer)) share.load(p.second, second);

  if constexpr (kProducer == Producer::kSiluMul) {
    share.template for_each_chunk<kCount>([&](int i) { x[i] = silu_mul(x[i], second[i]); });
  } else if constexpr (kProducer == Producer::kAddRmsNorm) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) x[i] = combine(x[i], second[i], Add{});
    if (pass != Pass::kMeasure) share.store(p.sum, x);
  }
  if constexpr (normalises(kProducer)) normalise<kProducer>(p, layout, share, x);

  const int64_t group = p.grouping.first_group_of_row(share.row) + share.group;
  Scaler scaler;
  if (pass == Pass::kEncode) {
    scaler = p.known_scaler(group);
  } else {
    const bool symmetric = !has_zero_point(p.rule);
    const Scope team = {layout.lanes, pass == Pass::kWhole ? layout.blocks_per_team : 1};
    const Range own = measure(x, [&](int i) { return share.window(i); }, symmetric);
    const Range range = reduce(own, team, symmetric);
    if (pass == Pass::kMeasure) {
      if (share.leader) merge_into_memory(p, group, range);
      return;
    }
    scaler = dynamic_scaler(p.rule, range, p.amax_bounds());
    if (share.leader && share.part == 0) p.store_scaler(group, scaler);
  }

  Codes codes[kCount];
  with_encoder(p, scaler, [&](auto encode) {
    share.template for_each_chunk<kCount>([&](int i) { codes[i] = encode(widen(x[i])); });
  });
  share.store(p.codes, codes);
}

template <class T, bool kAligned>
auto kernel_for(Producer producer) {
  switch (producer) {
    case Producer::kPlain: return row_kernel<T, Producer::kPlain, kAligned>;
    case Producer::kSiluMul: return row_kernel<T, Producer::kSiluMul, kAligned>;
    case Producer::kRmsNorm: return row_kernel<T, Producer::kRmsNorm, kAligned>;
    default: return row_kernel<T, Producer::kAddRmsNorm, kAligned>;
  }
}

}  // namespace

Status quantize_rows(const QuantizeParams& p, Pass pass, const Queue& queue) {
  constexpr int64_t kMaxGridY = 65535;
  const RowLayout layout = lay_out_rows(p, queue.device);
  const auto kernel = with_float_type(p.x.dtype, [&]<class T>(T) {
    return layout.aligned ? kernel_for<T, true>(p.producer) : kernel_for<T, false>(p.producer);
  });
  const int64_t blocks_down = ceil_div<int64_t>(p.rows, layout.rows_per_block);
  const int64_t layers = ceil_div(blocks_down, kMaxGridY);
  const Grid grid = {.blocks = layout.blocks_per_row,
                     .threads = dim3(layout.threads, layout.rows_per_block),
                     .cluster = layout.cluster,
                     .blocks_y = unsigned(ceil_div(blocks_down, layers)),
                     .blocks_z = unsigned(layers)};
  return launch(kernel, grid, queue, p, layout, pass);
}

}  // namespace jq::cuda
