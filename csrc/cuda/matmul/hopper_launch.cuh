// Turns a plan into a launch of the Hopper kernel.
#pragma once

#include "cuda/matmul/hopper_kernel.cuh"

namespace jq::cuda {

inline constexpr int kHeadStart = 4;  // in steps; more would hold up the previous kernel's loads

// What launching needs to know of one instance of the kernel.
template <class Product>
struct HopperInstance {
  void (*kernel)(HopperArguments<Product>);
  int threads, multiplying_threads;
  int control_bytes, scale_span;

  template <Math kMath, class Tiling>
  static constexpr HopperInstance of() {
    using Block = HopperBlock<kMath, Tiling, Product>;
    return {hopper_kernel<kMath, Tiling, Product>, Block::kThreads, Tiling::kThreads,
            sizeof(typename Block::Control), Tiling::kScaleSpan};
  }
};

template <class Product>
Status launch_hopper(const HopperInstance<Product>& instance, const Product& product,
                     const MatmulPlan& plan, const Queue& queue) {
  const MatmulParams& p = product.parts[0];
  const int steps = ceil_div<int64_t>(p.k, kTileDepth);
  MatmulPlan fitted = plan;
  fitted.split = std::min(plan.split, steps);
  const int cluster = fitted.cluster(), residents = TileShape{plan.m, plan.n}.residents();
  JQ_REQUIRE(plan.share_a * plan.share_b <= 2 && (plan.split == 1 || plan.swap) && cluster >= 1 &&
                 cluster <= kMaxCluster && queue.device.clusters[cluster] > 0,
             "the plan's cluster cannot be formed");

  JQ_REQUIRE(!kIsRagged<Product> || plan.share_b == 1, "the tiles of experts cannot share `b`");

  const auto columns =
      TiledAxis::make(p.n, plan.n / Product::kParts, p.block_scaled ? instance.scale_span : 8);
  JQ_REQUIRE(most_tiles_down(product, plan.m) * columns.count() < INT32_MAX / 4,
             "the arrays are too large for one launch");
  const SchedulerOf<Product> scheduler = {product, columns, steps, fitted};
  const int rows = scheduler.loaded_rows();
  HopperArguments<Product> arguments = {.scheduler = scheduler,
                                        .shares = RowShares::make(rows, fitted.split),
                                        .release = queue.release,
                                        .product = product};
  if (!kQuantizes<Product>) JQ_TRY(map_activations(p, rows, arguments.maps.a));
  for (int part = 0; part < Product::kParts; ++part) {
    JQ_TRY(map_weight(product.parts[part], product.experts, columns.step, arguments.maps.b[part]));
  }
  arguments.maps.step_bytes =
      ((kQuantizes<Product> ? 0 : rows) + Product::kParts * columns.step) * kTileDepth;

  const int tiles = scheduler.most_indices(), at_once = queue.device.clusters[cluster] * residents;
  const int waves = ceil_div(tiles, at_once);
  const int stage = (plan.m + plan.n) * kTileDepth;
  const int output = plan.m * staged_row_bytes(plan.n, size_of(p.out.dtype));
  const int inbox = fitted.split == 1 ? 0
                                      : fitted.split * arguments.shares.per_block *
                                            instance.multiplying_threads * RowShares::kGroupBytes;
  const int codes = kQuantizes<Product>
                        ? rows * ceil_div(steps, fitted.split) * kTileDepth + PackedRows::kOverrun
                        : 0;
  const int room = queue.device.shared_bytes / residents - instance.control_bytes - codes;
  const int most = std::min(room / stage, kMaxStages);
  const int beside = std::min(most, (room - output - inbox) / stage);
  const bool persists = waves > 1 && fitted.split == 1 && beside >= std::min(most, 3);
  const bool overlaid = !persists && beside < most;
  const int stages = overlaid ? most : beside;
  const int free = overlaid ? 0 : stages * stage;
  const int bytes = std::max(stages * stage, free + inbox + output);
  JQ_REQUIRE(stages >= 2 && bytes <= room, "the plan needs too much shared memory");
  arguments.shared = {stages, free, free + inbox, overlaid, bytes};
  arguments.usual_output = p.out.dtype == DType::kBfloat16 && p.out.rows_aligned(16) &&
                           p.n % kChunk == 0 && !p.a_zero_point.data;
  if (p.b_is_ready && !kIsSegmented<Product>) {
    arguments.head_start = std::min({kHeadStart, stages, steps / fitted.split});
  }

  // Only a dense product knows its waves, and can make them even.
  const int64_t clusters = !persists            ? tiles
                           : kIsRagged<Product> ? at_once
                                                : ceil_div(tiles, waves);
  const Grid grid = {clusters * cluster, unsigned(instance.threads),
                     instance.control_bytes + bytes + codes, cluster};
  return launch(instance.kernel, grid, queue, arguments);
}

// Looks for the plan's tile from `kTileShapes[kIndex]` on.
template <Math kMath, size_t kIndex, class Product>
Status run_with_tile(const Product& product, const MatmulPlan& plan, const Queue& queue) {
  if constexpr (kIndex == std::size(kTileShapes)) {
    return invalid("the Hopper kernel is not compiled for the plan's tile");
  } else {
    constexpr TileShape kShape = kTileShapes[kIndex];
    if constexpr (kShape.is_compiled(kMath, Product::kParts, kKindOf<Product>) &&
                  (!kQuantizes<Product> || kShape.m == kQuantizingWarps)) {
      if (kShape.m == plan.m && kShape.n == plan.n && kShape.swap == plan.swap) {
        using Tiling = WarpTiling<kShape.m, kShape.n, kShape.swap, Product::kParts>;
        return launch_hopper(HopperInstance<Product>::template of<kMath, Tiling>(), product, plan,
                             queue);
      }
    }
    return run_with_tile<kMath, kIndex + 1>(product, plan, queue);
  }
}

template <Math kMath, class Product>
Status run_hopper(const Product& product, const MatmulPlan& plan, const Queue& queue) {
  return run_with_tile<kMath, 0>(product, plan, queue);
}

}  // namespace jq::cuda
