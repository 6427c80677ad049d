#include "cuda/matmul/plan.h"

#include <algorithm>
#include <bit>

namespace jq::cuda {

Plan choose_plan(const MatmulParams& p, const Device& device) {
  if (!device.hopper() || p.k == 0) {
    const int side = p.m <= 64 ? 32 : 128;
    return {.kernel = Plan::kPortable, .m = side, .n = side};
  }
  if (p.m <= 128) {
    const int tokens = std::max<int>(16, std::bit_ceil<unsigned>(p.m));
    return {.kernel = Plan::kStreaming, .m = tokens, .n = 64, .cluster = p.k > 512 ? 2 : 1, .stages = 6};
  }
  return {.kernel = Plan::kPersistent, .m = 128, .n = 256, .cluster = 2, .stages = 3};
}

}  // namespace jq::cuda
