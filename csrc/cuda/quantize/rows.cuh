// The row kernels: load into registers, produce, measure, encode. The producer and the input dtype
// are template parameters; the grouping and the rule are run-time values.
#pragma once

#include "cuda/quantize/arguments.cuh"
#include "cuda/quantize/encode.cuh"
#include "cuda/quantize/produce.cuh"
#include "cuda/quantize/range.cuh"
#include "cuda/quantize/row_buffer.cuh"

namespace jq::cuda {

// Blocks of the largest size that should fit on a multiprocessor; this caps the registers.
constexpr int resident_blocks(DType dtype, Producer producer, int chunks, Form form) {
  if (dtype == DType::kFloat32) return 1;
  if (is_shifted(form)) return has_two_inputs(producer) && chunks > 2 ? 1 : 2;
  if (chunks == 2) return 3;
  const bool holds_one_input =
      producer == Producer::kPlain || (producer == Producer::kRmsNorm && form == Form::kGroupTeams);
  return holds_one_input && chunks <= 4 && form != Form::kUnaligned ? 3 : 2;
}

template <Form kForm>
__device__ __forceinline__ bool measures(Pass pass) {
  return has_group_teams(kForm) || pass != Pass::kEncode;
}

// `given` is used only by a pass that does not measure.
template <class T, int kCount, Form kForm>
__device__ __forceinline__ void quantize_share(const QuantizeParams& p, const RowLayout& layout,
                                               Pass pass, const Share<kCount, kForm>& share,
                                               const ScalerInputs& given, Chunk<T> (&x)[kCount]) {
  Scaler scaler;
  if (measures<kForm>(pass)) {
    const bool symmetric = !p.zero_point;
    const int blocks = pass == Pass::kWhole ? layout.teams_per_group.divisor : 1;
    const Scope team = has_block_teams(kForm)   ? Scope::block()
                       : has_group_teams(kForm) ? Scope::of(share.kGroupLanes)
                                                : Scope::of(layout.lanes, blocks);
    const Range range =
        reduce(measure(x, [&](int i) { return share.window(i); }, symmetric), team, symmetric);
    if (!share.kCommon && pass == Pass::kMeasure) {
      if (share.leader) merge_into_memory(p, share.group_index(p), range);
      return;
    }
    scaler = p.scaler_for(range);
    if (share.leader && share.part == 0) p.store_scaler(share.group_index(p), scaler);
  } else {
    scaler = share.kCommon ? static_scaler(given.scale, 0) : p.scaler(given);
  }

  Codes codes[kCount];
  with_encoder<T>(p, scaler, [&](auto encode) {
    keep_packed(x);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i > 4 && i >= layout.chunks) break;  // odd lengths leave the last few empty
      codes[i] = encode(widen(x[i]));
    }
  });
  share.store(p.codes.row<uint8_t>(share.row), codes);
}

template <class T, Producer kProducer, int kCount, Form kForm>
__global__ void __launch_bounds__(kMaxRowThreads,
                                  resident_blocks(kDTypeOf<T>, kProducer, kCount, kForm))
    row_kernel(const __grid_constant__ ArgumentsOf<kForm> arguments) {
  const auto& [p, layout, pass, release] = arguments.unpack(kProducer);
  // Encoding runs backwards after a measuring pass, which leaves the last rows in L2.
  const Share<kCount, kForm> share(p, layout, pass == Pass::kEncode && p.given_high);
  begin_kernel(release);

  // Loaded first, so that its latency hides behind that of the values.
  ScalerInputs given;
  if (!measures<kForm>(pass))
    given = share.kCommon ? ScalerInputs{*p.scale} : p.load_scaler_inputs(share.group_index(p));
  Chunk<T> x[kCount];
  produce<T, kProducer>(p, layout, pass, share, x);
  quantize_share(p, layout, pass, share, given, x);
}

// Returns the static scale, if there is one, and folds `amax_limit` into `p.bounds`.
template <Form kForm>
__device__ __forceinline__ ScalerInputs read_once_for_all_rows(QuantizeParams& p, Pass pass) {
  const ScalerInputs given = {measures<kForm>(pass) ? 0.0f : *p.scale};
  p.bounds = p.amax_bounds();
  p.amax_limit = nullptr;
  return given;
}

// The RMS norm of many rows. It has too much arithmetic for other blocks' loads to keep memory
// busy, so each block loops over rows, keeps the weight in registers and prefetches the next row.
template <class T, Form kForm>
__global__ void __maxnreg__(kPersistentRegisters)
    persistent_norm_kernel(const CommonArguments arguments) {
  auto [p, layout, pass, release] = arguments.unpack(Producer::kRmsNorm);
  Share<kNormChunks, kForm> share(p, layout, false);
  begin_kernel(release);

  Chunk<T> x[kNormChunks], next[kNormChunks], weight[kNormChunks];
  share.load(p.x.row<T>(share.row), next);
  share.load(static_cast<const T*>(p.weight.data), weight);
  const ScalerInputs given = read_once_for_all_rows<kForm>(p, pass);
#pragma unroll 1
  for (; share.row < unsigned(p.rows); share.row += gridDim.y) {
#pragma unroll
    for (int i = 0; i < kNormChunks; ++i) x[i] = next[i];
    const unsigned next_row = share.row + gridDim.y;
    if (next_row < unsigned(p.rows)) share.load(p.x.row<T>(next_row), next);
    normalise(p, layout, share, x, [&](int i, const Chunk<T>& normed) {
      return combine(normed, weight[i], Multiply{});
    });
    quantize_share(p, layout, pass, share, given, x);
    // A reduction's shared memory is free again after any other barrier.
    if (!has_block_teams(kForm) || !measures<kForm>(pass)) __syncthreads();
  }
}

// Many rows that are not aligned. Shifting leaves no registers for the next row, so that waits in
// shared memory while each block loops over rows.
template <class T, Producer kProducer, Form kForm>
__global__ void __maxnreg__(kPersistentRegisters)
    buffered_row_kernel(const CommonArguments arguments) {
#if __CUDA_ARCH__ == 900
  auto [p, layout, pass, release] = arguments.unpack(kProducer);
  Share<kNormChunks, kForm> share(p, layout, false);
  using Buffer = RowBuffer<T, 1 + has_two_inputs(kProducer)>;
  __shared__ uint64_t filled;
  Buffer buffer(p, reinterpret_cast<typename Buffer::Barrier&>(filled));
  begin_kernel(release);

  if (threadIdx.x == 0) buffer.fetch(share.row);
  Chunk<T> x[kNormChunks], second[kNormChunks], weight[kNormChunks];
  if (normalises(kProducer)) {
    share.load(static_cast<const T*>(p.weight.data), weight);
    share.load_edges(static_cast<const T*>(p.weight.data), weight);
  }
  const ScalerInputs given = read_once_for_all_rows<kForm>(p, pass);
#pragma unroll 1
  for (; share.row < unsigned(p.rows); share.row += gridDim.y) {
    buffer.take(share, x, second);
    __syncthreads();  // which also frees the reductions' shared memory
    const unsigned next_row = share.row + gridDim.y;
    if (threadIdx.x == 0 && next_row < unsigned(p.rows)) buffer.fetch(next_row);
    join_inputs<kProducer>(p, pass, share, x, second);
    if constexpr (normalises(kProducer)) {
      normalise(p, layout, share, x, [&](int i, const Chunk<T>& normed) {
        return combine(normed, weight[i], Multiply{});
      });
    }
    quantize_share(p, layout, pass, share, given, x);
  }
#endif
}

template <class T, Producer kProducer, Form kForm>
auto kernel_for(const RowLayout& layout) {
  if constexpr (is_buffered(kProducer, kForm)) {
    if (layout.persistent_blocks) return buffered_row_kernel<T, kProducer, kForm>;
  }
  if constexpr (kProducer == Producer::kRmsNorm && is_common(kForm) && !is_shifted(kForm)) {
    if (layout.persistent_blocks) return persistent_norm_kernel<T, kForm>;
  }
  if constexpr (kForm == Form::kBlockTeams) {
    if (layout.chunks == 1) return row_kernel<T, kProducer, 1, kForm>;
  }
  constexpr int kMost = max_chunks(kProducer, kDTypeOf<T>, kForm);
  if constexpr (kProducer == Producer::kSiluMul && has_block_teams(kForm)) {
    if (layout.chunks <= 2) return row_kernel<T, kProducer, 2, kForm>;
  }
  if constexpr (kMost == 8 && kForm != Form::kUnalignedBlockTeams) {
    if (layout.chunks <= 4) return row_kernel<T, kProducer, 4, kForm>;
  }
  return row_kernel<T, kProducer, kMost, kForm>;
}

inline Grid grid_for(const QuantizeParams& p, const RowLayout& layout) {
  const int64_t blocks_down = layout.persistent_blocks
                                  ? layout.persistent_blocks
                                  : ceil_div<int64_t>(p.rows, layout.rows_per_block);
  const int64_t layers = ceil_div(blocks_down, kMaxGridRows);
  return {.blocks = layout.blocks_per_row,
          .threads = dim3(layout.threads, layout.rows_per_block),
          .shared_bytes = shared_bytes_for(p, layout),
          .cluster = layout.cluster,
          .blocks_y = unsigned(ceil_div(blocks_down, layers)),
          .blocks_z = unsigned(layers)};
}

template <class T, Producer kProducer, Form kForm>
Status run_form(const QuantizeParams& p, const RowLayout& layout, Pass pass, const Queue& queue) {
  if constexpr (is_compiled(kProducer, kDTypeOf<T>, kForm)) {
    return launch(kernel_for<T, kProducer, kForm>(layout), grid_for(p, layout), queue,
                  ArgumentsOf<kForm>{p, layout, pass, queue.release});
  }
  no_kernel_for("layout of rows");
}

template <Producer kProducer>
Status run_producer(const QuantizeParams& p, Pass pass, const Queue& queue) {
  const RowLayout layout = lay_out_rows(p, queue.device);
  return with_float_type(p.x.dtype, [&]<class T>(T) {
    switch (layout.form) {
      case Form::kBlockTeams:
        return run_form<T, kProducer, Form::kBlockTeams>(p, layout, pass, queue);
      case Form::kGroupTeams:
        return run_form<T, kProducer, Form::kGroupTeams>(p, layout, pass, queue);
      case Form::kUnalignedBlockTeams:
        return run_form<T, kProducer, Form::kUnalignedBlockTeams>(p, layout, pass, queue);
      case Form::kShiftedBlockTeams:
        return run_form<T, kProducer, Form::kShiftedBlockTeams>(p, layout, pass, queue);
      case Form::kShiftedGroupTeams:
        return run_form<T, kProducer, Form::kShiftedGroupTeams>(p, layout, pass, queue);
      case Form::kAligned: return run_form<T, kProducer, Form::kAligned>(p, layout, pass, queue);
      case Form::kUnaligned:
        return run_form<T, kProducer, Form::kUnaligned>(p, layout, pass, queue);
    }
    no_kernel_for("layout of rows");
  });
}

// Compiled in norm.cu, so that two cores can share the work.
extern template Status run_producer<Producer::kRmsNorm>(const QuantizeParams&, Pass, const Queue&);
extern template Status run_producer<Producer::kAddRmsNorm>(const QuantizeParams&, Pass,
                                                           const Queue&);

}  // namespace jq::cuda
