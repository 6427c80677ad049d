// The product for many rows, whose cost is the tensor cores' time.
//
// One block stays on each multiprocessor and walks through output tiles of 128 x `kN`. One
// warpgroup loads, and runs ahead into the next tile; two multiply, 64 rows each. In a cluster of
// two, the blocks take tiles that lie one above the other, and each loads half of the weight tile
// for both.
#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>

#include "cuda/cluster.cuh"
#include "cuda/matmul/mainloop.cuh"
#include "cuda/matmul/output_stage.cuh"
#include "cuda/matmul/tensor_map.h"
#include "cuda/matmul/tile_scales.cuh"

namespace jq::cuda {
namespace {

constexpr int kM = 2 * kWarpgroupRows;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = 3 * kWarpgroupSize;
constexpr int kSharedBytes = 227 * 1024 - kStaticSharedBytes;
constexpr int kBandTiles = 16;

struct Maps {
  OperandMaps operands;
  CUtensorMap out;
};

struct Tile {
  int row, column;
};

template <int kN>
__device__ __forceinline__ unsigned count_tiles(const MatmulParams& p, int cluster) {
  return ceil_div<unsigned>(p.m, kM * cluster) * ceil_div<unsigned>(p.n, kN);
}

// Tiles are numbered down a band of rows and then across it, so that the tiles in flight form
// a square, whose operands stay in L2.
template <int kN, class Visit>
__device__ __forceinline__ void for_each_tile(const MatmulParams& p, int cluster, Visit visit) {
  const unsigned down = ceil_div(int(p.m), kM * cluster), across = ceil_div(int(p.n), kN);
  const unsigned band = kBandTiles / cluster;
  for (unsigned index = cute::cluster_id_in_grid().x; index < down * across;
       index += cute::cluster_grid_dims().x) {
    const unsigned top = index / (band * across) * band;
    const unsigned height = min(band, down - top), within = index - top * across;
    const int row = (top + within % height) * cluster + cute::block_rank_in_cluster();
    visit(Tile{row * kM, int(within / height) * kN});
  }
}

template <Math kMath, int kN>
struct Persistent {
  static constexpr bool kBlockScaled = kMath == Math::kFp8Block;
  using Pipe = Pipeline<kM, kN, kBlockScaled>;
  using Output = OutputStage<kN>;

  // Of the tile in hand. They arrive during its main loop.
  struct alignas(16) EpilogueScales {
    TileScales<kM, kN> of;
    Tile tile;
    Barrier filled, released;
  };

  static constexpr int kOtherBytes =
      kConsumerWarps * sizeof(Output) + sizeof(EpilogueScales) + sizeof(typename Pipe::Control);
  static constexpr int kStages =
      std::min<int>(kMaxStages, (kSharedBytes - kOtherBytes) / sizeof(typename Pipe::Tiles));

  struct Shared {
    typename Pipe::Tiles tiles[kStages];
    Output outputs[kConsumerWarps];
    EpilogueScales scales;
    typename Pipe::Control control;
  };

  struct View {
    int warpgroup;
    int row;  // the first of this thread's two, in the tile

    __device__ const void* rows(const typename Pipe::Tiles& tiles) const {
      return tiles.a[warpgroup * kWarpgroupRows];
    }
    __device__ const void* columns(const typename Pipe::Tiles& tiles) const { return tiles.b; }

    __device__ auto factors(const typename Pipe::Scales& scales) const {
      constexpr int kSpan = kN % kScaleBlock ? kScaleSpan : kScaleBlock;
      const float a[] = {scales.a(row), scales.a(row + 8)};
      float b[kN / kSpan];
#pragma unroll
      for (int span = 0; span < kN / kSpan; ++span) b[span] = scales.b(span * kSpan / kScaleSpan);
      return [=](int i) { return a[i / 2 % 2] * b[2 * i / kSpan]; };
    }
  };

  __device__ static void load_tiles(const MatmulParams& p, const OperandMaps& maps, int cluster,
                                    Pipe& pipeline) {
    constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    constexpr auto kReadOnce = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);
    // With few rows, all the blocks that need a weight tile read it at about the same time.
    const uint64_t weight_hint = int(p.m) <= 4 * kM ? kReadOnce : kHint;
    const int matrix = p.stack.read(), mapped_matrix = p.b_matrix_stride ? matrix : 0;
    const int own_half = cute::block_rank_in_cluster() * (kN / 2);
    for_each_tile<kN>(p, cluster, [&](Tile tile) {
#pragma unroll 1
      for (int k = 0; k < int(p.k); k += kTileDepth, pipeline.advance()) {
        pipeline.wait_until_released();
        if (cute::elect_one_sync()) {
          auto& tiles = pipeline.tiles();
          uint64_t* filled = pipeline.barrier();
          if (cluster == 1) {
            cute::SM90_TMA_LOAD_3D::copy(&maps.b, filled, weight_hint, tiles.b, k, tile.column,
                                         mapped_matrix);
          } else {
            cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&maps.b, filled, 0b11, weight_hint,
                                                   tiles.b[own_half], k, tile.column + own_half,
                                                   mapped_matrix);
          }
          cute::SM90_TMA_LOAD_3D::copy(&maps.a, filled, kHint, tiles.a, k, tile.row, 0);
        }
        pipeline.load_scales(p, tile.row, tile.column, matrix, k / kTileDepth, 0,
                             ceil_div(int(p.k), kTileDepth));
        pipeline.commit(sizeof(typename Pipe::Tiles));
      }
    });
    pipeline.finish_loading();
  }

  __device__ static void load_tile_scales(const MatmulParams& p, int cluster,
                                          EpilogueScales& scales) {
    const int matrix = p.stack.read();
    uint32_t phase = 0;
    for_each_tile<kN>(p, cluster, [&](Tile tile) {
      scales.of.load(p, tile.row, tile.column, matrix, [&] { scales.released.wait(phase ^= 1); });
      if (threadIdx.x % kScaleLoaders == 0) scales.tile = tile;
      scales.filled.arrive();
    });
  }

  // `corner` is the warp's in the output, and `own_row` the thread's first in the tile.
  template <class Sum>
  __device__ __forceinline__ static void finish_tile(const MatmulParams& p, Tile corner,
                                                     int own_row, const Sum (&sums)[kN / 2],
                                                     const TileScales<kM, kN>& scales,
                                                     Output& output) {
    struct alignas(16) Neighbours {
      ColumnScale scales[2];
    };
    const auto* columns = reinterpret_cast<const Neighbours*>(scales.columns) + threadIdx.x % 4;
    const RowScale rows[] = {scales.rows[own_row], scales.rows[own_row + 8]};
    // The outputs from sums i and i + 1.
    const auto pair = [&](int i) {
      const Neighbours both = columns[i / 4 * 4];
      return float2{finish(to_float(sums[i]), rows[i / 2 % 2], both.scales[0]),
                    finish(to_float(sums[i + 1]), rows[i / 2 % 2], both.scales[1])};
    };

    if (p.out.dtype == DType::kBfloat16) return output.template fill<bfloat16>(pair);
    if (p.out.dtype == DType::kFloat16) return output.template fill<half>(pair);
    store_floats<kN>(p, corner.row, corner.column, pair);
  }

  __device__ static void consume(const MatmulParams& p, int cluster, int warp, Pipe& pipeline,
                                 EpilogueScales& scales, Output& output, const CUtensorMap* map) {
    const View view = {warp / 4, warp * kWarpRows + int(threadIdx.x) % kWarpSize / 4};
    const unsigned tiles = count_tiles<kN>(p, cluster), clusters = cute::cluster_grid_dims().x;
    Tile corner = {-1};  // of this warp's rows in the last tile
    const auto send_last_tile = [&] {
      if (map && corner.row >= 0) output.send(*map, corner.row, corner.column);
    };
    uint32_t phase = 1;
#pragma unroll 1
    for (unsigned index = cute::cluster_id_in_grid().x; index < tiles; index += clusters) {
      SumOf<kMath> sums[kN / 2];
      multiply<kMath, kN, kMath == Math::kFp8 && kN <= 128>(
          pipeline, ceil_div(int(p.k), kTileDepth), view, sums, send_last_tile);
      scales.filled.wait(phase ^= 1);
      corner = {scales.tile.row + warp * kWarpRows, scales.tile.column};
      output.wait_until_free();
      if (kMath == Math::kInt8 && p.a_zero_point.data) {
        float centred[kN / 2];
#pragma unroll
        for (int i = 0; i < kN / 2; ++i) {
          centred[i] = remove_zero_point(sums[i], scales.of.rows[view.row + i / 2 % 2 * 8],
                                         scales.of.column_sums[column_of_sum(i)]);
        }
        pin(centred);
        finish_tile(p, corner, view.row, centred, scales.of, output);
      } else {
        finish_tile(p, corner, view.row, sums, scales.of, output);
      }
      scales.released.arrive();
      if (!map && p.out.dtype != DType::kFloat32) output.copy_out(p, corner.row, corner.column);
    }
    send_last_tile();
    output.wait_until_free();  // shared memory must outlive the copies that read it
  }
};

template <Math kMath, int kN>
__global__ void __launch_bounds__(kThreads, 1)
    persistent_kernel(const __grid_constant__ Maps maps, const MatmulParams p, const int cluster,
                      const bool tma_stores, const bool releases_early) {
  using P = Persistent<kMath, kN>;
  extern __shared__ __align__(kSwizzleAlignment) uint8_t memory[];
  auto& [tiles, outputs, scales, control] = *reinterpret_cast<typename P::Shared*>(memory);
  typename P::Pipe pipeline(tiles, control, P::kStages, cluster);
  const int warp = uniform_warp_index();

  if (warp < P::kStages && cute::elect_one_sync()) pipeline.initialise(warp, kConsumerWarps);
  if (warp == kConsumerWarps + 1 && cute::elect_one_sync()) {
    scales.filled.init(kScaleLoaders);
    scales.released.init(kConsumerWarps * kWarpSize);
  }
  if (warp == kConsumerWarps && cute::elect_one_sync()) {
    cute::prefetch_tma_descriptor(&maps.operands.a);
    cute::prefetch_tma_descriptor(&maps.operands.b);
    if (tma_stores) cute::prefetch_tma_descriptor(&maps.out);
  }
  cutlass::arch::fence_barrier_init();
  meet_cluster();
  begin_kernel(releases_early);

  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    if (warp == kConsumerWarps) P::load_tiles(p, maps.operands, cluster, pipeline);
    if (threadIdx.x >= kThreads - kScaleLoaders) P::load_tile_scales(p, cluster, scales);
  } else {
    cutlass::arch::warpgroup_reg_alloc<224>();
    P::consume(p, cluster, warp, pipeline, scales, outputs[warp], tma_stores ? &maps.out : nullptr);
  }
  meet_cluster();  // no block may leave while its partner still signals it
}

template <Math kMath, int kN>
Status run(const MatmulParams& p, const MatmulPlan& plan, const Queue& queue) {
  using P = Persistent<kMath, kN>;
  Maps maps = {};
  JQ_TRY(map_operands(p, kM, kN / plan.cluster, maps.operands));
  if (tma_can_store(p)) JQ_TRY(map_output(p, kWarpRows, maps.out));

  const int64_t tiles = ceil_div<int64_t>(p.m, kM * plan.cluster) * ceil_div<int64_t>(p.n, kN);
  const int64_t clusters = std::min<int64_t>(tiles, queue.device.multiprocessors / plan.cluster);
  const Grid grid = {clusters * plan.cluster, kThreads, sizeof(typename P::Shared), plan.cluster};
  return launch(persistent_kernel<kMath, kN>, grid, queue, maps, p, plan.cluster, tma_can_store(p),
                queue.releases_early);
}

}  // namespace

Status run_persistent(const MatmulParams& p, const MatmulPlan& plan, const Queue& queue) {
  JQ_REQUIRE(plan.m == kM && (plan.cluster == 1 || plan.cluster == 2),
             "the persistent kernel has m = 128, and a cluster of 1 or 2");
  return with_math(math_of(p), [&](auto math) {
    switch (plan.n) {
      case 64: return run<math(), 64>(p, plan, queue);
      case 128: return run<math(), 128>(p, plan, queue);
      case 192: return run<math(), 192>(p, plan, queue);
      case 256: return run<math(), 256>(p, plan, queue);
      default: return invalid("the persistent kernel has n = 64, 128, 192 or 256");
    }
  });
}

}  // namespace jq::cuda
