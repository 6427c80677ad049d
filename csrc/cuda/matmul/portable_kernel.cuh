// The product for GPUs other than Hopper, and for an empty K: cp.async into a ring of stages,
// ldmatrix, and mma.sync.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/util.hpp>

#include "cuda/activations.cuh"
#include "cuda/launch.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/mma.cuh"
#include "cuda/matmul/plan.h"

#include <cuda_pipeline_primitives.h>

namespace jq::cuda {
namespace portable {

constexpr int kPieces = kTileDepth / sizeof(uint4);

// One step of K for `kSide` rows of an operand, swizzled so that ldmatrix meets no bank conflict.
template <int kSide>
struct OperandTile {
  uint4 pieces[kSide][kPieces];

  __device__ uint4& at(int row, int piece) { return pieces[row][piece ^ row % 8]; }

  // Whatever lies past `rows` or `depth` becomes zero. A source's rows come in runs of eight, and
  // the runs of `kParts` sources take turns; this one is `part`.
  template <int kThreads, int kParts = 1>
  __device__ void start_load(const uint8_t* source, int64_t stride, int rows, int depth,
                             int part = 0) {
#pragma unroll
    for (int first = 0; first < kSide / kParts; first += kThreads / kPieces) {
      const int row = first + threadIdx.x / kPieces, piece = threadIdx.x % kPieces;
      const int bytes = row < rows ? max(0, min(16, depth - piece * 16)) : 0;
      const int place = (row / 8 * kParts + part) * 8 + row % 8;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                       cute::cast_smem_ptr_to_uint(&at(place, piece))),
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

// Stores two outputs at an even column, as far as they are inside their row.
__device__ __forceinline__ void store_pair(const Matrix& out, int64_t n, int row, int column,
                                           float2 pair) {
  if (column >= n) return;
  with_output_type(out.dtype, [&]<class T>(T) {
    struct alignas(2 * sizeof(T)) Both {
      T left, right;
    };
    T* target = out.row<T>(row) + column;
    if (column + 1 < n && is_aligned(target, sizeof(Both))) {
      *reinterpret_cast<Both*>(target) = {T(pair.x), T(pair.y)};
    } else {
      target[0] = T(pair.x);
      if (column + 1 < n) target[1] = T(pair.y);
    }
  });
}

// Each of these gives two outputs from the results of their parts.

__device__ __forceinline__ float2 join_parts(const PlainProduct&, const float2 (&parts)[1]) {
  return parts[0];
}

template <class T>
__device__ __noinline__ float2 activate_pair(Activation activation, float2 gate, float2 up) {
  const Floats out =
      widen(activate_mul(activation, round_to<T>({gate.x, gate.y}), round_to<T>({up.x, up.y})));
  return {out[0], out[1]};
}

__device__ __forceinline__ float2 join_parts(const GatedProduct& product,
                                             const float2 (&parts)[2]) {
  return with_output_type(product.parts[0].out.dtype, [&]<class T>(T) {
    return activate_pair<T>(product.activation, parts[0], parts[1]);
  });
}

// The block's tile, which has no rows if a ragged product has no need of the block.
template <int kSide, class Product>
__device__ __forceinline__ Schedule::Slot own_tile(const Product& product) {
  const MatmulParams& p = product.parts[0];
  if constexpr (kIsRagged<Product>) {
    const unsigned across = ceil_div(int(p.n), kSide / Product::kParts);
    if (blockIdx.x >= *product.schedule.count * across) return {};
    return product.schedule.at(blockIdx.x, across);
  } else if constexpr (kIsSegmented<Product>) {
    const unsigned down = ceil_div(int(p.m), kSide), tiles = down * ceil_div(int(p.n), kSide);
    const unsigned within = blockIdx.x % tiles;
    return {int(blockIdx.x / tiles), int(within % down * kSide), int(p.m), int(within / down)};
  } else {
    const unsigned down = ceil_div(int(p.m), kSide);
    return {0, int(blockIdx.x % down * kSide), int(p.m), int(blockIdx.x / down)};
  }
}

template <class Product>
__device__ __forceinline__ Segment own_segment(const Product& product, int expert) {
  if constexpr (kIsSegmented<Product>) return product.segments.of(expert);
  return {0, ceil_div(int(product.parts[0].k), kTileDepth)};
}

// A thread's mmas across a tile take the parts in turn, so that it has all of an output's.
template <class Mma, int kSide, class Product>
__global__ void __launch_bounds__(Shape<kSide>::kThreads)
    portable_kernel(const Product product, const Release release) {
  constexpr int kParts = Product::kParts;
  const MatmulParams& p = product.parts[0];
  using S = Shape<kSide>;
  using Sum = typename Mma::Sum;
  constexpr bool kInt8 = std::is_same_v<Mma, Int8Mma>;
  extern __shared__ uint4 shared[];
  auto* stages = reinterpret_cast<typename S::Stage*>(shared);
  begin_kernel(release);

  const Schedule::Slot tile = own_tile<kSide>(product);
  if (!tile.end_row) return;
  const int tile_row = tile.first_row, tile_column = tile.across * (kSide / kParts);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int warp_row = warp / S::kWarpsAcross * S::kDown * 16;
  const int warp_column = warp % S::kWarpsAcross * S::kAcross * 8;
  const int row = tile_row + warp_row + lane / 4;
  const int column = tile_column + warp_column / kParts + lane % 4 * 2;
  const MatrixChoice choice = {int(p.stack.read()), tile.expert};
  const int matrix = choice.in_tables(product);
  const Segment segment = own_segment(product, tile.expert);
  const int steps = segment.steps;

  const auto start_load = [&](int step) {
    if (step < steps) {
      const int k = (segment.first + step) * kTileDepth;
      auto& [a, b] = stages[step % S::kStages];
      a.template start_load<S::kThreads>(p.a.row<uint8_t>(tile_row) + k, p.a.stride,
                                         tile.end_row - tile_row, p.k - k);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const MatmulParams& own = product.parts[part];
        b.template start_load<S::kThreads, kParts>(
            own.b.row<uint8_t>(tile_column) +
                choice.in_weight(product, part) * own.b_matrix_stride + k,
            own.b.stride, p.n - tile_column, p.k - k, part);
      }
    }
    __pipeline_commit();
  };
  const auto block_scale = [&](int own_row, int part, int step) {
    if (!p.block_scaled) return 1.0f;
    const float a_scale = p.a_scale.at(min(own_row, int(p.m) - 1))[segment.first + step];
    if (kIsSegmented<Product>) return a_scale;
    return a_scale * product.parts[part].b_scale.at(tile_column / kScaleBlock, matrix)[step];
  };
  const auto run_scale = [&](int own_column, int step) {
    if (!kIsSegmented<Product> || !p.block_scaled) return 1.0f;
    return p.b_scale.at(min(own_column, int(p.n) - 1), matrix)[segment.first + step];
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
      float factors[2 * S::kDown][kParts];
#pragma unroll
      for (int i = 0; i < 2 * S::kDown * kParts; ++i) {
        factors[i / kParts][i % kParts] =
            block_scale(row + i / kParts * 8, i % kParts, step) * Mma::kCorrection;
      }
      typename S::template Sums<float> partial = {};
      S::template multiply<Mma>(stages[step % S::kStages], warp_row, warp_column, partial);
      S::for_each_sum([&](int i, int j, int e) {
        const float of_column = run_scale(column + 8 * j + e % 2, step);
        totals[i][j][e] += partial[i][j][e] * (factors[2 * i + e / 2][j % kParts] * of_column);
      });
    }
  }

  RowScale rows[2 * S::kDown];
#pragma unroll
  for (int i = 0; i < 2 * S::kDown; ++i) rows[i] = row_scale(product, row + 8 * i, tile.expert);
#pragma unroll
  for (int j = 0; j < S::kAcross; j += kParts) {
    const int left = column + 8 * j / kParts;
    ColumnScale columns[kParts][2];
    int32_t column_sums[kParts][2];
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      columns[i / 2][i % 2] = column_scale(product.parts[i / 2], left + i % 2, matrix, tile.expert);
      column_sums[i / 2][i % 2] = column_sum(product.parts[i / 2], left + i % 2, matrix);
    }
#pragma unroll
    for (int i = 0; i < 2 * S::kDown; ++i) {
      const auto result = [&](int part, int side) {
        const Sum sum = totals[i / 2][j + part][i % 2 * 2 + side];
        return finish(kInt8 ? remove_zero_point(sum, rows[i], column_sums[part][side]) : sum,
                      rows[i], columns[part][side]);
      };
      float2 parts[kParts];
#pragma unroll
      for (int part = 0; part < kParts; ++part) parts[part] = {result(part, 0), result(part, 1)};
      if (row + 8 * i < tile.end_row) {
        store_pair(output_of(product, tile.expert), p.n, row + 8 * i, left,
                   join_parts(product, parts));
      }
    }
  }
}

template <int kSide, class Product>
Status run(const Product& product, bool widen, const Queue& queue) {
  using S = Shape<kSide>;
  const MatmulParams& p = product.parts[0];
  const auto kernel = math_of(p) == Math::kInt8 ? portable_kernel<Int8Mma, kSide, Product>
                      : widen                   ? portable_kernel<WidenedFp8Mma, kSide, Product>
                                                : portable_kernel<Fp8Mma, kSide, Product>;
  const int64_t tiles =
      most_tiles_down(product, kSide) * ceil_div<int64_t>(p.n, kSide / Product::kParts);
  return launch(kernel, {tiles, S::kThreads, S::kStages * sizeof(typename S::Stage)}, queue,
                product, queue.release);
}

}  // namespace portable

template <class Product>
Status run_portable(const Product& product, const MatmulPlan& plan, const Queue& queue) {
  const bool widen = plan.widen || queue.device.code_version < 89;
  if constexpr (!kIsSegmented<Product>) {
    if (plan.m == 32 && plan.n == 32) return portable::run<32>(product, widen, queue);
  }
  JQ_REQUIRE(plan.m == 128 && plan.n == 128,
             "the portable kernel has m = n = 32 or 128, and only 128 for segments");
  return portable::run<128>(product, widen, queue);
}

}  // namespace jq::cuda
