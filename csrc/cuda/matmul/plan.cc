#include "cuda/matmul/plan.h"

#include <cmath>
#include <map>

#include "cuda/matmul/cost_model.h"
#include "cuda/matmul/tiles.h"

namespace jq::cuda {
namespace {

MatmulPlan plan_portable(const Problem& p, const Device& device) {
  if (p.kind == ProductKind::kSegmented) return {MatmulPlan::kPortable, 128, 128};
  const int64_t tiles = ceil_div<int64_t>(p.m, 128) * ceil_div<int64_t>(p.n, 128 / p.parts);
  const int side = 2 * tiles < device.multiprocessors || p.m <= int64_t{64} * p.experts ? 32 : 128;
  return {MatmulPlan::kPortable, side, side};
}

MatmulPlan plan_hopper(const Problem& p, const Device& device) {
  MatmulPlan best = plan_portable(p, device);
  float least = INFINITY;
  for (const TileShape& shape : kTileShapes) {
    if (!shape.is_compiled(p.math, p.parts, p.kind)) continue;
    for (const int split : {1, 2, 3, 4, 6, 8}) {
      for (const auto [share_a, share_b] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
        const MatmulPlan plan = {.kernel = MatmulPlan::kHopper,
                                 .m = shape.m,
                                 .n = shape.n,
                                 .swap = shape.swap,
                                 .share_a = share_a,
                                 .share_b = share_b,
                                 .split = split};
        if ((split > 1 && !shape.swap) || plan.cluster() > kMaxCluster) continue;
        if (p.kind == ProductKind::kRagged && share_b > 1) continue;
        const float time = estimate_time(p, plan, device);
        if (time >= least) continue;
        least = time;
        best = plan;
      }
    }
  }
  return best;
}

}  // namespace

MatmulPlan choose_plan(const Problem& p, const Device& device) {
  // TMA cannot describe an empty array.
  if (!device.hopper() || p.k == 0) return plan_portable(p, device);

  // Weighing every plan takes as long as a launch, and a model repeats a few shapes.
  constexpr size_t kMostRemembered = 4096;
  thread_local std::map<std::pair<Problem, int>, MatmulPlan> plans;
  const auto key = std::pair(p, device.ordinal);
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostRemembered) plans.clear();
  return plans[key] = plan_hopper(p, device);
}

}  // namespace jq::cuda
