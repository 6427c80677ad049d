// The product for GPUs other than Hopper, and for an empty K: cp.async into a ring of stages,
// ldmatrix, and mma.sync.
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/util.hpp>

#include "cuda/launch.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/mma.cuh"
#include "cuda/matmul/plan.h"

#include <cuda_pipeline_primitives.h>

namespace jq::cuda {
namespace {

constexpr int kPieces = kTileDepth / sizeof(uint4);

// One step of K for `kSide` rows of an operand, swizzled so that ldmatrix meets no bank conflict.
template <int kSide>
struct OperandTile {
  uint4 pieces[kSide][kPieces];

  __device__ uint4& at(int row, int piece) { return pieces[row][piece ^ row % 8]; }

  // Whatever lies past `rows` or `depth` becomes zero.
  template <int kThreads>
  __device__ void start_load(const uint8_t* source, int64_t stride, int rows, int depth) {
#pragma unroll
    for (int first = 0; first < kSide; first += kThreads / kPieces) {
      const int row = first + threadIdx.x / kPieces, piece = threadIdx.x % kPieces;
      const int bytes = row < rows ? max(0, min(16, depth - piece * 16)) : 0;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                       cute::cast_smem_ptr_to_uint(&at(row, piece))),
                   "l"(bytes ? source + row * stride + piece * 16 : source), "r"(bytes)
                   : "memory");
    }
  }

  // Rows `row` to `row + 15` over 32 of K, as four 8 x 16 quarters: down, and then across.
  __device__ void load_fragment(int row, int k, uint32_t (&quarters)[4]) {
    const int lane = threadIdx.x % kWarpSize;
    cute::SM75_U32x4_LDSM_N::copy(
        reinterpret_cast<cute::uint128_t&>(at(row + lane % 16, k / 16 + lane / 16)), quarters[0],
        quarters[1], quarters[2], quarters[3]);
  }
};

template <int kSide>
struct Shape {
  static constexpr int kWarpsDown = 2, kWarpsAcross = kSide == 128 ? 4 : 2;
  static constexpr int kThreads = kWarpsDown * kWarpsAcross * kWarpSize;
  static constexpr int kDown = kSide / kWarpsDown / 16, kAcross = kSide / kWarpsAcross / 8;  // mmas
  static constexpr int kStages = kSide == 128 ? 3 : 6;  // within the 99 KB of the smaller chips

  struct Stage {
    OperandTile<kSide> a, b;
  };

  template <class Sum>
  using Sums = Sum[kDown][kAcross][4];

  template <class Visit>
  __device__ __forceinline__ static void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < kDown * kAcross * 4; ++i) visit(i / 4 / kAcross, i / 4 % kAcross, i % 4);
  }

  // Adds the product of one stage to the sums of the warp whose corner is `row`, `column`.
  template <class Mma>
  __device__ __forceinline__ static void multiply(Stage& stage, int row, int column,
                                                  Sums<typename Mma::Sum>& sums) {
#pragma unroll
    for (int k = 0; k < kTileDepth; k += 32) {
      uint32_t a[kDown][4];
#pragma unroll
      for (int i = 0; i < kDown; ++i) stage.a.load_fragment(row + 16 * i, k, a[i]);
#pragma unroll
      for (int j = 0; j < kAcross; j += 2) {
        uint32_t b[4];
        stage.b.load_fragment(column + 8 * j, k, b);
#pragma unroll
        for (int i = 0; i < kDown; ++i) {
          Mma::add(a[i], {b[0], b[2]}, sums[i][j]);
          Mma::add(a[i], {b[1], b[3]}, sums[i][j + 1]);
        }
      }
    }
  }
};

template <class Mma, int kSide>
__global__ void __launch_bounds__(Shape<kSide>::kThreads)
    portable_kernel(const MatmulParams p, const bool releases_early) {
  using S = Shape<kSide>;
  using Sum = typename Mma::Sum;
  constexpr bool kInt8 = std::is_same_v<Mma, Int8Mma>;
  extern __shared__ uint4 shared[];
  auto* stages = reinterpret_cast<typename S::Stage*>(shared);
  begin_kernel(releases_early);

  const unsigned tiles_down = ceil_div(int(p.m), kSide);
  const int tile_row = blockIdx.x % tiles_down * kSide,
            tile_column = blockIdx.x / tiles_down * kSide;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warp_row = warp / S::kWarpsAcross * S::kDown * 16;
  const int warp_column = warp % S::kWarpsAcross * S::kAcross * 8;
  const int row = tile_row + warp_row + lane / 4, column = tile_column + warp_column + lane % 4 * 2;
  const int matrix = p.stack.read();
  const int steps = ceil_div(int(p.k), kTileDepth);

  const auto start_load = [&](int step) {
    if (step < steps) {
      const int k = step * kTileDepth;
      auto& [a, b] = stages[step % S::kStages];
      a.template start_load<S::kThreads>(p.a.row<uint8_t>(tile_row) + k, p.a.stride, p.m - tile_row,
                                         p.k - k);
      b.template start_load<S::kThreads>(
          p.b.row<uint8_t>(tile_column) + matrix * p.b_matrix_stride + k, p.b.stride,
          p.n - tile_column, p.k - k);
    }
    __pipeline_commit();
  };
  const auto block_scale = [&](int own_row, int step) {
    if (!p.block_scaled) return 1.0f;
    return p.a_scale.at(min(own_row, int(p.m) - 1))[step] *
           p.b_scale.at(tile_column / kScaleBlock, matrix)[step];
  };

  typename S::template Sums<Sum> totals = {};
  for (int step = 0; step < S::kStages - 1; ++step) start_load(step);
  for (int step = 0; step < steps; ++step) {
    __pipeline_wait_prior(S::kStages - 2);
    __syncthreads();
    start_load(step + S::kStages - 1);
    if constexpr (kInt8) {
      S::template multiply<Mma>(stages[step % S::kStages], warp_row, warp_column, totals);
    } else {
      float factors[2 * S::kDown];
#pragma unroll
      for (int i = 0; i < 2 * S::kDown; ++i) {
        factors[i] = block_scale(row + 8 * i, step) * Mma::kCorrection;
      }
      typename S::template Sums<float> partial = {};
      S::template multiply<Mma>(stages[step % S::kStages], warp_row, warp_column, partial);
      S::for_each_sum([&](int i, int j, int e) {
        totals[i][j][e] += partial[i][j][e] * factors[2 * i + e / 2];
      });
    }
  }

  RowScale rows[2 * S::kDown];
#pragma unroll
  for (int i = 0; i < 2 * S::kDown; ++i) rows[i] = row_scale(p, row + 8 * i);
#pragma unroll
  for (int j = 0; j < S::kAcross; ++j) {
    const int left = column + 8 * j;
    const ColumnScale columns[] = {column_scale(p, left, matrix),
                                   column_scale(p, left + 1, matrix)};
    const int32_t column_sums[] = {column_sum(p, left, matrix), column_sum(p, left + 1, matrix)};
#pragma unroll
    for (int i = 0; i < 2 * S::kDown; ++i) {
      const auto output = [&](int side) {
        const Sum sum = totals[i / 2][j][i % 2 * 2 + side];
        return finish(kInt8 ? remove_zero_point(sum, rows[i], column_sums[side]) : sum, rows[i],
                      columns[side]);
      };
      store_pair(p, row + 8 * i, left, {output(0), output(1)});
    }
  }
}

template <int kSide>
Status run(const MatmulParams& p, bool widen, const Queue& queue) {
  using S = Shape<kSide>;
  const auto kernel = p.a.dtype == DType::kInt8 ? portable_kernel<Int8Mma, kSide>
                      : widen                   ? portable_kernel<WidenedFp8Mma, kSide>
                                                : portable_kernel<Fp8Mma, kSide>;
  const int64_t tiles = ceil_div<int64_t>(p.m, kSide) * ceil_div<int64_t>(p.n, kSide);
  return launch(kernel, {tiles, S::kThreads, S::kStages * sizeof(typename S::Stage)}, queue, p,
                queue.releases_early);
}

}  // namespace

Status run_portable(const MatmulParams& p, const MatmulPlan& plan, const Queue& queue) {
  JQ_REQUIRE(plan.m == plan.n && (plan.m == 0 || plan.m == 32 || plan.m == 128),
             "the portable kernel has m = n = 32 or 128");
  const bool widen = plan.widen || queue.device.code_version < 89;
  return plan.m == 32 ? run<32>(p, widen, queue) : run<128>(p, widen, queue);
}

}  // namespace jq::cuda
