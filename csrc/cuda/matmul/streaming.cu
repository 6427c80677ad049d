// The product for few rows, whose cost is the time to read the weight.
//
// The operands swap sides: output channels fill the tensor cores' 64 rows, and the few tokens are
// the narrow side. The blocks of a cluster split K so that every multiprocessor has work, and then
// add their sums, in a fixed order, through each other's shared memory.
#include <algorithm>

#include "cuda/cluster.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/mainloop.cuh"
#include "cuda/matmul/sum_exchange.cuh"
#include "cuda/matmul/tensor_map.h"

namespace jq::cuda {
namespace {

// Each block of a cluster takes `steps` of K, and the first `longer` blocks one more.
struct Split {
  int steps, longer;
};

template <Math kMath, int kTokens, int kChannels>
struct Streaming {
  static constexpr bool kBlockScaled = kMath == Math::kFp8Block;
  static constexpr int kConsumers = kChannels / kWarpgroupRows * kWarpgroupSize;
  static constexpr int kThreads = kConsumers + kWarpSize;

  using Pipe = Pipeline<kTokens, kChannels, kBlockScaled>;
  using Sum = SumOf<kMath>;
  using Exchange = SumExchange<Sum, kTokens, kConsumers>;

  struct Control {
    typename Pipe::Control pipeline;
    alignas(16) RowTerms tokens[kTokens];
    Barrier sums_arrived;
  };

  // Shared memory holds the tiles, the control block, and the slots of the exchange.
  static int shared_bytes(const Plan& plan) {
    return plan.stages * sizeof(typename Pipe::Tiles) + sizeof(Control) +
           Exchange::bytes(plan.cluster);
  }

  struct Work {
    int token, channel;  // the first of each
    int first_step, steps;

    __device__ explicit Work(Split split) {
      const int rank = cute::block_rank_in_cluster();
      token = blockIdx.y * kTokens;
      channel = cute::cluster_id_in_grid().x * kChannels;
      first_step = rank * split.steps + min(rank, split.longer);
      steps = split.steps + (rank < split.longer);
    }
  };

  struct View {
    int warpgroup;

    __device__ const void* rows(const typename Pipe::Tiles& tiles) const {
      return tiles.b[warpgroup * kWarpgroupRows];
    }
    __device__ const void* columns(const typename Pipe::Tiles& tiles) const { return tiles.a; }

    __device__ auto factors(const typename Pipe::Scales& scales) const {
      float of_token[kTokens / 4];
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        of_token[i] = scales.a[column_of_sum(i / 2 * 4 + i % 2)];
      }
      const float of_channels = scales.b[warpgroup];
      return [=](int i) { return of_token[i / 4 * 2 + i % 2] * of_channels; };
    }
  };

  __device__ static void load_weight(const OperandMaps& maps, const Work& work, int step,
                                     int matrix, const Pipe& pipeline, int stage) {
    constexpr auto kReadOnce = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);
    cute::SM90_TMA_LOAD_3D::copy(&maps.b, pipeline.barrier(stage), kReadOnce,
                                 pipeline.tiles(stage).b, step * kTileDepth, work.channel, matrix);
  }

  // The weight tiles of the first `head_start` steps are already on their way.
  __device__ static void load(const MatmulParams& p, const OperandMaps& maps, const Work& work,
                              Pipe& pipeline, int head_start) {
    constexpr auto kShared = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    const int matrix = p.stack.read(), mapped_matrix = p.b_matrix_stride ? matrix : 0;
    const int bytes = (min(int(p.m), kTokens) + kChannels) * kTileDepth;
    const int end_step = work.first_step + work.steps;
#pragma unroll 1
    for (int step = work.first_step; step < end_step; ++step, pipeline.advance()) {
      pipeline.wait_until_released();
      if (cute::elect_one_sync()) {
        if (step >= work.first_step + head_start) {
          load_weight(maps, work, step, mapped_matrix, pipeline, pipeline.stage());
        }
        cute::SM90_TMA_LOAD_3D::copy(&maps.a, pipeline.barrier(), kShared, pipeline.tiles().a,
                                     step * kTileDepth, work.token, 0);
      }
      pipeline.load_scales(p, work.token, work.channel, matrix, step, work.first_step, end_step);
      pipeline.commit(bytes);
    }
    pipeline.finish_loading();
  }

  // What a thread needs for its two channels, which are eight apart.
  struct Channels {
    int first;
    ColumnTerms terms[2];
    int32_t sums[2];

    __device__ Channels(const MatmulParams& p, const Work& work)
        : first(work.channel + threadIdx.x / kWarpSize * kWarpRows + row_of_sum(0)) {
      const int matrix = p.stack.read();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        sums[i] = kMath == Math::kInt8 ? column_sum(p, first + 8 * i, matrix) : 0;
        terms[i] = column_terms(p, first + 8 * i, matrix);
      }
    }
  };

  template <class T>
  __device__ static void finish_and_store(const MatmulParams& p, const Work& work,
                                          const Exchange& exchange, const Channels& channels,
                                          const RowTerms* tokens) {
    T* const origin = p.out.row<T>(work.token) + channels.first;
    const int tokens_left = int(p.m) - work.token, channels_left = int(p.n) - channels.first;
    exchange.for_each_total([&](int group, const Sum(&sums)[4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = column_of_sum(4 * group + i % 2), side = i / 2;
        const RowTerms row = tokens[token];
        const float sum =
            kMath == Math::kInt8 ? remove_zero_point(sums[i], row, channels.sums[side]) : sums[i];
        const T value = finish(sum, row, channels.terms[side]);
        if (token < tokens_left && 8 * side < channels_left) {
          origin[token * p.out.stride + 8 * side] = value;
        }
      }
    });
  }
};

template <Math kMath, int kTokens, int kChannels>
__global__ void __launch_bounds__(Streaming<kMath, kTokens, kChannels>::kThreads)
    streaming_kernel(const __grid_constant__ OperandMaps maps, const MatmulParams p,
                     const Plan plan, const Split split) {
  using S = Streaming<kMath, kTokens, kChannels>;
  extern __shared__ __align__(kSwizzleAlignment) uint8_t shared[];
  auto* tiles = reinterpret_cast<typename S::Pipe::Tiles*>(shared);
  auto& control = *reinterpret_cast<typename S::Control*>(tiles + plan.stages);
  const typename S::Work work(split);
  typename S::Pipe pipeline(tiles, control.pipeline, plan.stages, 1);
  const typename S::Exchange exchange(&control + 1, control.sums_arrived, plan.cluster,
                                      int(p.m) - work.token);
  const int warp = uniform_warp_index();

  if (warp == S::kConsumers / kWarpSize) {
    const int head_start = p.b_is_ready ? min(plan.stages, work.steps) : 0;
    if (cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&maps.b);
      cute::prefetch_tma_descriptor(&maps.a);
      const int matrix = head_start && p.b_matrix_stride ? p.stack.read() : 0;
#pragma unroll 1
      for (int stage = 0; stage < plan.stages; ++stage) {
        pipeline.initialise_filled(stage);
        if (stage >= head_start) continue;
        cutlass::arch::fence_view_async_shared();
        S::load_weight(maps, work, work.first_step + stage, matrix, pipeline, stage);
      }
    }
    cutlass::arch::fence_barrier_init();
    meet_cluster();
    begin_kernel();
    S::load(p, maps, work, pipeline, head_start);
    return;
  }

  if (cute::elect_one_sync()) {
    constexpr int kWarps = S::kConsumers / kWarpSize;
#pragma unroll 1
    for (int stage = warp; stage < plan.stages; stage += kWarps) {
      pipeline.initialise_released(stage, kWarps);
    }
    if (warp == 3) exchange.initialise();
  }
  cutlass::arch::fence_barrier_init();
  meet_cluster();
  begin_kernel();
  const RowTerms token =
      threadIdx.x < kTokens ? row_terms(p, work.token + threadIdx.x) : RowTerms{};
  const typename S::Channels channels(p, work);
  if (threadIdx.x < kTokens) control.tokens[threadIdx.x] = token;
  cutlass::arch::NamedBarrier::sync(S::kConsumers, 0);

  typename S::Sum totals[kTokens / 2];
  multiply<kMath, kTokens, kMath == Math::kFp8 && kTokens == 128>(
      pipeline, work.steps, typename S::View{warp / 4}, totals);
  exchange.trade(totals);
  switch (p.out.dtype) {
    case DType::kBfloat16:
      S::template finish_and_store<bfloat16>(p, work, exchange, channels, control.tokens);
      break;
    case DType::kFloat16:
      S::template finish_and_store<half>(p, work, exchange, channels, control.tokens);
      break;
    default: S::template finish_and_store<float>(p, work, exchange, channels, control.tokens);
  }
}

template <Math kMath, int kTokens, int kChannels>
Status run(const MatmulParams& p, Plan plan, const Queue& queue) {
  using S = Streaming<kMath, kTokens, kChannels>;
  const int64_t blocks_across = ceil_div<int64_t>(p.n, kChannels) * plan.cluster;
  const int64_t blocks_down = ceil_div<int64_t>(p.m, kTokens);

  // Where the blocks cannot have a multiprocessor each, leave room for two on one. Large clusters
  // do not fit the chip's clusters of multiprocessors evenly.
  const bool crowded =
      blocks_across * blocks_down > queue.device.multiprocessors || plan.cluster > 2;
  const int room = queue.device.shared_bytes / (crowded ? 2 : 1);
  while (plan.stages > 2 && S::shared_bytes(plan) > room) --plan.stages;

  OperandMaps maps;
  // Rows of a stage past the last token are left as they are, and give sums that nobody reads.
  JQ_TRY(map_operands(p, std::min<int64_t>(p.m, kTokens), kChannels, maps));
  const int steps = ceil_div<int64_t>(p.k, kTileDepth);
  const Grid grid = {.blocks = blocks_across,
                     .threads = S::kThreads,
                     .shared_bytes = S::shared_bytes(plan),
                     .cluster = plan.cluster,
                     .blocks_y = unsigned(blocks_down)};
  return launch(streaming_kernel<kMath, kTokens, kChannels>, grid, queue, maps, p, plan,
                Split{steps / plan.cluster, steps % plan.cluster});
}

}  // namespace

Status run_streaming(const MatmulParams& p, const Plan& plan, const Queue& queue) {
  JQ_REQUIRE(plan.cluster >= 1 && plan.cluster <= kMaxCluster && plan.stages >= 2 &&
                 plan.stages <= kMaxStages,
             "the streaming kernel has a cluster of 1 to 8, and 2 to 8 stages");
  return with_math(math_of(p), [&](auto math) {
    const auto has_tile = [&](int m, int n) { return plan.m == m && plan.n == n; };
    if (has_tile(16, 64)) return run<math(), 16, 64>(p, plan, queue);
    if (has_tile(32, 64)) return run<math(), 32, 64>(p, plan, queue);
    if (has_tile(64, 64)) return run<math(), 64, 64>(p, plan, queue);
    if (has_tile(128, 64)) return run<math(), 128, 64>(p, plan, queue);
    if (has_tile(64, 128)) return run<math(), 64, 128>(p, plan, queue);
    return invalid("the streaming kernel has no such tile");
  });
}

}  // namespace jq::cuda
