// Estimates how long the Hopper kernel takes with a plan, well enough to choose among plans.
#pragma once

#include "cuda/matmul/plan.h"

namespace jq::cuda {

// In nanoseconds. Infinite for a plan that should not be tried on this product.
float estimate_time(const Problem& problem, const MatmulPlan& plan, const Device& device);

}  // namespace jq::cuda
