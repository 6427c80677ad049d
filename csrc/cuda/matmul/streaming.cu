// The product for few rows, whose cost is the time to read the weight.
//
// The blocks of a cluster split K so that every multiprocessor has work, and then add their sums,
// in a fixed order, through each other's shared memory. One warp loads the operands, two fetch the
// scales and biases, and one or two warpgroups multiply.
#include <algorithm>
#include <bit>

#include "cuda/cluster.cuh"
#include "cuda/matmul/mainloop.cuh"
#include "cuda/matmul/streaming_tile.cuh"
#include "cuda/matmul/sum_exchange.cuh"
#include "cuda/matmul/tensor_map.h"

namespace jq::cuda {
namespace {

constexpr int kChannels = kStreamingChannels;
constexpr int kHeadStart = 4;  // in steps; more would hold up the loads of the previous kernel

// Each of the 2 ^ `bits` blocks of a cluster takes `steps` of K, and the first `longer` one more.
struct Split {
  int bits, steps, longer;
  int stages;
};

template <Math kMath, int kTokens>
struct Streaming {
  using Tile = StreamingTile<kTokens>;
  using Pipe = Pipeline<kTokens, kChannels, kMath == Math::kFp8Block>;
  using Sum = SumOf<kMath>;

  static constexpr int kConsumers = Tile::kWarpgroups * kWarpgroupSize;
  static constexpr int kConsumerWarps = kConsumers / kWarpSize;
  static constexpr int kThreads = kConsumers + kScaleLoaders + kWarpSize;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kSums = Tile::kWidth / 2;  // of each consumer

  struct Control {
    typename Pipe::Control pipeline;
    typename Tile::EpilogueScales scales;
    Barrier scales_loaded, sums_arrived;
  };

  __host__ __device__ static int inbox_bytes(int bits) {
    return (kSums - (kSums >> bits)) * kConsumers * sizeof(Sum);
  }

  // Shared memory holds the tiles, the control block, and the inbox of the exchange.
  static int shared_bytes(const Split& split) {
    return split.stages * sizeof(typename Pipe::Tiles) + sizeof(Control) + inbox_bytes(split.bits);
  }

  struct Work {
    int rank;
    int token, channel;  // the first of each
    int first_step, steps;

    __device__ explicit Work(const Split& split) {
      rank = blockIdx.x & ((1 << split.bits) - 1);
      token = blockIdx.y * kTokens;
      channel = (blockIdx.x >> split.bits) * kChannels;
      first_step = rank * split.steps + min(rank, split.longer);
      steps = split.steps + (rank < split.longer);
    }
  };

  __device__ static void load_weight(const OperandMaps& maps, const Work& work, int step,
                                     int matrix, const Pipe& pipeline, int stage) {
    constexpr auto kReadOnce = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);
    cute::SM90_TMA_LOAD_3D::copy(&maps.b, pipeline.barrier(stage), kReadOnce,
                                 pipeline.tiles(stage).b, step * kTileDepth, work.channel, matrix);
  }

  // The first `head_start` weight tiles need not wait for the previous kernel.
  __device__ static void start_loading(const MatmulParams& p, const OperandMaps& maps,
                                       const Work& work, const Pipe& pipeline, int head_start) {
    if (!head_start || !cute::elect_one_sync()) return;
    const int matrix = p.b_matrix_stride ? p.stack.read() : 0;
#pragma unroll 1
    for (int stage = 0; stage < head_start; ++stage) {
      load_weight(maps, work, work.first_step + stage, matrix, pipeline, stage);
    }
  }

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

  template <int kBlocks = 1>
  __device__ __forceinline__ static void finish(int bits, int rank, Sum (&sums)[kSums],
                                                Control& control,
                                                const typename Tile::Writer& writer) {
    if constexpr (kBlocks < kMaxCluster) {
      if (1 << bits > kBlocks) return finish<2 * kBlocks>(bits, rank, sums, control, writer);
    }
    const SumExchange<Sum, kSums, kConsumers, kBlocks> exchange(&control + 1, control.sums_arrived);
    exchange.send(sums, rank);
    control.scales_loaded.wait(0);
    exchange.receive(sums);
    writer.template write<kSums / kBlocks>(sums, control.scales);
  }

  __device__ static void consume(const MatmulParams& p, const Work& work, int bits, int warp,
                                 Pipe& pipeline, Control& control) {
    const typename Tile::View view = {unsigned(warp)};
    const typename Tile::Writer writer(p, {work.token, work.channel},
                                       view.place_of_sum(work.rank * (kSums >> bits)));
    if (bits) wait_for_cluster();
    Sum sums[kSums] = {};  // for a block with no steps
    if (work.steps) multiply<kMath, Tile::kWidth, false>(pipeline, work.steps, view, sums, [] {});
    finish(bits, work.rank, sums, control, writer);
  }
};

template <Math kMath, int kTokens>
__global__ void __launch_bounds__(Streaming<kMath, kTokens>::kThreads)
    streaming_kernel(const __grid_constant__ OperandMaps maps, const Split split,
                     const MatmulParams p, const bool releases_early) {
  using S = Streaming<kMath, kTokens>;
  extern __shared__ __align__(kSwizzleAlignment) uint8_t shared[];
  auto* tiles = reinterpret_cast<typename S::Pipe::Tiles*>(shared);
  auto& control = *reinterpret_cast<typename S::Control*>(tiles + split.stages);
  typename S::Pipe pipeline(tiles, control.pipeline, split.stages, 1);
  const int warp = uniform_warp_index();
  const bool loads = warp == S::kWarps - 1;

  if (cute::elect_one_sync()) {
    if (loads) {
      cute::prefetch_tma_descriptor(&maps.b);
      cute::prefetch_tma_descriptor(&maps.a);
      control.scales_loaded.init(kScaleLoaders);
      control.sums_arrived.init(1);
      control.sums_arrived.arrive_and_expect_tx(S::inbox_bytes(split.bits));
    } else {
#pragma unroll 1
      for (int stage = warp; stage < split.stages; stage += S::kWarps - 1) {
        pipeline.initialise(stage, S::kConsumerWarps);
      }
    }
  }
  const typename S::Work work(split);
  cutlass::arch::fence_barrier_init();
  __syncthreads();
  if (split.bits) arrive_in_cluster();  // the others may now send their sums

  if (loads) {
    const int head_start = p.b_is_ready ? min(kHeadStart, min(split.stages, work.steps)) : 0;
    S::start_loading(p, maps, work, pipeline, head_start);
    begin_kernel(releases_early);
    S::load(p, maps, work, pipeline, head_start);
  } else if (warp >= S::kConsumerWarps) {
    begin_kernel(releases_early);
    control.scales.load(p, work.token, work.channel, p.stack.read(), [] {});
    control.scales_loaded.arrive();
  } else {
    begin_kernel(releases_early);
    S::consume(p, work, split.bits, warp, pipeline, control);
  }
}

template <Math kMath, int kTokens>
Status run(const MatmulParams& p, const MatmulPlan& plan, const Queue& queue) {
  using S = Streaming<kMath, kTokens>;
  const int64_t blocks_across = ceil_div<int64_t>(p.n, kChannels) * plan.cluster;
  const int64_t blocks_down = ceil_div<int64_t>(p.m, kTokens);
  const int steps = ceil_div<int64_t>(p.k, kTileDepth);
  Split split = {std::countr_zero<unsigned>(plan.cluster), steps / plan.cluster,
                 steps % plan.cluster, plan.stages};

  // Where the blocks cannot have a multiprocessor each, leave room for two on one. Large clusters
  // do not fit the chip's clusters of multiprocessors evenly.
  const bool crowded =
      blocks_across * blocks_down > queue.device.multiprocessors || plan.cluster > 2;
  const int room = queue.device.shared_bytes / (crowded ? 2 : 1);
  while (split.stages > 2 && S::shared_bytes(split) > room) --split.stages;

  OperandMaps maps;
  // Rows of a stage past the last token are left as they are, and give sums that nobody reads.
  JQ_TRY(map_operands(p, std::min<int64_t>(p.m, kTokens), kChannels, maps));
  const Grid grid = {.blocks = blocks_across,
                     .threads = S::kThreads,
                     .shared_bytes = S::shared_bytes(split),
                     .cluster = plan.cluster,
                     .blocks_y = unsigned(blocks_down)};
  return launch(streaming_kernel<kMath, kTokens>, grid, queue, maps, split, p,
                queue.releases_early);
}

}  // namespace

Status run_streaming(const MatmulParams& p, const MatmulPlan& plan, const Queue& queue) {
  JQ_REQUIRE(std::has_single_bit<unsigned>(plan.cluster) && plan.cluster <= kMaxCluster &&
                 plan.stages >= 2 && plan.stages <= kMaxStages,
             "the streaming kernel has a cluster of 1, 2, 4 or 8, and 2 to 8 stages");
  return with_math(math_of(p), [&](auto math) {
    switch (plan.n == kChannels ? plan.m : 0) {
      case 16: return run<math(), 16>(p, plan, queue);
      case 32: return run<math(), 32>(p, plan, queue);
      case 64: return run<math(), 64>(p, plan, queue);
      case 128: return run<math(), 128>(p, plan, queue);
      default: return invalid("the streaming kernel has m = 16, 32, 64 or 128, and n = 64");
    }
  });
}

}  // namespace jq::cuda
