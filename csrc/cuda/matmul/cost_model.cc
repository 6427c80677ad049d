#include "cuda/matmul/cost_model.h"

#include <algorithm>
#include <cmath>

#include "cuda/matmul/tiles.h"

namespace jq::cuda {
namespace {

// In nanoseconds, fitted on an H200 to rank plans. A line is one row's 128 bytes of a step.
constexpr float kFixed = 1530;           // to start, and to wait for the first loads
constexpr float kFirstLine = 3.37;       // more for each line of the first stage
constexpr float kTensorLine = 0.632;     // for each line along the width, in each warpgroup
constexpr float kSharedLine = 0.218;     // for each line written to or read from shared memory
constexpr float kL2Line = 0.123;         // for each line from L2, when the whole chip is reading
constexpr float kFactorLine = 0.228;     // more in `kTensorLine` for swap-AB's block scales
constexpr float kLateFactorLine = 0.1;   // the same for block scales that are read late
constexpr float kPairing = 19.1;         // for each step in which two blocks wait for each other
constexpr float kLatency = 222;          // for each step, shared among the stages
constexpr float kCrowding = 2.99;        // a factor for two blocks on one multiprocessor
constexpr float kStagedOutput = 0.0492;  // for each output of a tile that another follows
constexpr float kLastOutput = 0.0922;    // for each of the last tile, when the whole chip stores
constexpr float kExchange = 68, kExchangedSum = 0.33;  // in split-K
constexpr float kMemoryFactor = 1.06;                  // on the peak rate
constexpr float kReread = 0.5;  // more of the weight, if blocks read it without sharing
// A discount for a plan that saves the quantiser's launch. Rows that come quantised get it too, so
// that they get the same plan and the same bits.
constexpr float kOwnQuantizer = 300;

// More rows leave no room for the sums of a split beside a float32 output.
constexpr int kMostSplitRows = 192;

// How the rows fall into tiles.
struct RowTiles {
  int64_t count;
  float loaded, stored;  // rows of each
  float matrices;        // of the weight, that are read
};

RowTiles dense_rows(const Problem& p, const MatmulPlan& plan) {
  const int64_t count = ceil_div<int64_t>(p.m, plan.m);
  const float rows = ceil_div(p.m, round_up<int64_t>(count, plan.share_b));
  return {count, rows, rows, 1};
}

// What to expect when each row goes to a random expert, and some experts are a little more popular.
RowTiles ragged_rows(const Problem& p, const MatmulPlan& plan) {
  const double used = p.experts * (1 - std::pow(1 - 1.0 / p.experts, p.m));
  const double mean = p.m / used, spread = std::sqrt(2 * (mean + 0.0025 * mean * mean));
  double each = mean / plan.m + 0.5;
  if (mean < 8 * plan.m) {
    each = 1;
    for (int rows = plan.m; rows < std::min<int64_t>(p.m, 12 * plan.m); rows += plan.m) {
      each += std::erfc((rows + 0.5 - mean) / spread) / 2;
    }
  }
  return {std::llround(used * each), float(std::min<int64_t>(p.m, plan.m)), float(mean / each),
          float(used)};
}

}  // namespace

bool gains_by_quantizing(const Problem& p, const MatmulPlan& plan, const Device& device) {
  const bool plan_fits = plan.kernel == MatmulPlan::kHopper && plan.m == kQuantizingWarps &&
                         p.m <= plan.m && plan.n > 0 && plan.share_a * plan.share_b == 1;
  return plan_fits && p.kind == ProductKind::kDense && p.math != Math::kFp8Block &&
         p.k <= kQuantizingWarps / p.m * kQuantizedByWarp &&
         ceil_div<int64_t>(p.n * p.parts, plan.n) <= device.multiprocessors;
}

float estimate_time(const Problem& p, const MatmulPlan& plan, const Device& device) {
  const TileShape shape = {plan.m, plan.n, bool(plan.swap)};
  const auto [down, rows, stored_rows, matrices] =
      (p.kind == ProductKind::kRagged ? ragged_rows : dense_rows)(p, plan);
  const bool block_scaled = p.math == Math::kFp8Block,
             segmented = p.kind == ProductKind::kSegmented;
  const int64_t segments = segmented ? p.experts : 1;
  const int64_t all_steps = ceil_div<int64_t>(p.k, segments * kTileDepth);
  const int64_t tiles = segments * ceil_div<int64_t>(down, plan.share_b) *
                        ceil_div<int64_t>(p.n, plan.n / p.parts * plan.share_a);
  const int64_t room = device.clusters[plan.cluster()];
  if (!room || down < plan.share_b) return INFINITY;
  const int64_t waves = ceil_div(tiles, room * shape.residents());
  if (plan.split > 1 && (waves > 1 || all_steps < 2 * plan.split || plan.m > kMostSplitRows)) {
    return INFINITY;
  }

  const int control_bytes = !block_scaled ? 3072 : segmented ? 16384 : 12288;
  const int output_bytes = plan.m * staged_row_bytes(plan.n, std::max(2, size_of(p.out_dtype)));
  const int stage_room =
      device.shared_bytes / shape.residents() - control_bytes - (waves > 1 ? output_bytes : 0);
  const int stages = std::min(kMaxStages, stage_room / ((plan.m + plan.n) * kTileDepth));
  if (stages < 3) return INFINITY;

  const int64_t running = ceil_div(tiles, waves);
  const float busy_share = std::min(1.0f, float(running * plan.cluster()) / device.multiprocessors);
  const float steps = ceil_div<int64_t>(all_steps, plan.split), outputs = stored_rows * plan.n;

  // Shared memory is as near its limit as the tensor cores: each warpgroup reads the whole width.
  const bool promotes = p.math == Math::kFp8 || block_scaled;
  const int pieces = promotes && shape.width() > (block_scaled ? 192 : 208) ? 2 : 1;
  const float width_lines = shape.height() / 64 * shape.width();
  // A gated tile of 192 columns has six of the weight's scales, and registers to read one ahead.
  const float factor_line = !block_scaled                  ? 0
                            : plan.swap                    ? kFactorLine
                            : p.parts > 1 && plan.n == 192 ? kLateFactorLine
                                                           : 0;
  float step = width_lines * (kTensorLine + factor_line) +
               kSharedLine * (width_lines + pieces * shape.height() + rows + plan.n) +
               kL2Line * busy_share * (rows / plan.share_a + plan.n / plan.share_b);
  if (running > room) step *= kCrowding;
  step += kLatency / stages + (plan.share_a * plan.share_b > 1 ? kPairing : 0);

  const float compute = waves * steps * step + (waves - 1) * kStagedOutput * plan.m * plan.n;
  const bool rereads = p.kind == ProductKind::kDense && down > plan.share_b;
  const float memory = (p.m + (matrices + rereads * kReread) * p.parts * p.n) * p.k /
                       (kMemoryFactor * device.memory_rate);
  const float exchange =
      plan.split > 1 ? kExchange + kExchangedSum * outputs * (plan.split - 1) / plan.split : 0;
  // Computing and reading overlap, but not wholly when they take about as long.
  return kFixed + kFirstLine * (rows + plan.n) + std::sqrt(compute * compute + memory * memory) +
         exchange + kLastOutput * busy_share * outputs / plan.split -
         kOwnQuantizer * gains_by_quantizing(p, plan, device);
}

}  // namespace jq::cuda
