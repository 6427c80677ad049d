#include "cuda/matmul/plan.h"

#include <algorithm>
#include <bit>

namespace jq::cuda {
namespace {

int64_t count_tiles(const MatmulParams& p, int m, int n) {
  return ceil_div<int64_t>(p.m, m) * ceil_div<int64_t>(p.n, n);
}

int64_t count_steps(const MatmulParams& p) { return ceil_div<int64_t>(p.k, kTileDepth); }

MatmulPlan plan_streaming(const MatmulParams& p, const Device& device) {
  constexpr int n = kStreamingChannels;
  // Split K until most multiprocessors have a block. If K is too short for that, split the rows.
  const int most_splits = std::clamp<int64_t>(count_steps(p) / 2, 1, kMaxCluster);
  int m = std::clamp<int>(std::bit_ceil<uint64_t>(p.m), 16, 128);
  while (m > 16 && count_tiles(p, m / 2, n) * most_splits <= device.multiprocessors) m /= 2;

  const int64_t tiles = count_tiles(p, m, n);
  int splits =
      std::bit_floor<unsigned>(std::clamp<int64_t>(device.multiprocessors / tiles, 1, most_splits));
  // Large clusters fit the chip badly, and some of their blocks would share a multiprocessor.
  if (splits > 2 && 8 * tiles * splits > 7 * device.multiprocessors) splits /= 2;
  const int stages = std::clamp<int64_t>(ceil_div<int64_t>(count_steps(p), splits), 2, kMaxStages);
  return {MatmulPlan::kStreaming, m, n, splits, stages};
}

// A wide tile is the more efficient, and a narrow one wastes less of the last wave.
MatmulPlan plan_persistent(const MatmulParams& p, const Device& device) {
  const int64_t tiles_down = ceil_div<int64_t>(p.m, 128);
  const int cluster = tiles_down % 2 == 0 || tiles_down > 16 ? 2 : 1;

  // In cycles, as measured on an H200.
  const auto cost = [&](int n) {
    const int64_t step = std::max(4 * n + (p.block_scaled ? 70 : 30), 460);
    const int64_t epilogue = 11 * n + 500, last_store = 16 * n;
    const int64_t waves =
        ceil_div<int64_t>(count_tiles(p, 128 * cluster, n), device.multiprocessors / cluster);
    return waves * (count_steps(p) * step + epilogue) + last_store;
  };
  const int n = std::ranges::min({64, 128, 192, 256}, {}, cost);
  const bool little_to_share = n <= 128 && tiles_down <= 4;
  return {MatmulPlan::kPersistent, 128, n, little_to_share ? 1 : cluster};
}

}  // namespace

MatmulPlan choose_plan(const MatmulParams& p, const Device& device) {
  if (!device.hopper() || p.k == 0) {  // TMA cannot describe an empty array
    const int side = 2 * count_tiles(p, 128, 128) < device.multiprocessors || p.m <= 64 ? 32 : 128;
    return {MatmulPlan::kPortable, side, side};
  }
  const bool fills_chip = 2 * count_tiles(p, 128, 64) > device.multiprocessors;
  return p.m > 64 && fills_chip ? plan_persistent(p, device) : plan_streaming(p, device);
}

}  // namespace jq::cuda
