// Estimates how long the Hopper kernel takes with a plan, well enough to choose among plans.
#pragma once

#include "cuda/matmul/plan.h"

namespace jq::cuda {

// In nanoseconds. Infinite for a plan that should not be tried on this product.
float estimate_time(const Problem& problem, const MatmulPlan& plan, const Device& device);

// Whether the shapes let the plan's blocks quantise the rows themselves, and gain by it.
// With more tiles than multiprocessors, that takes longer than a kernel of its own.
bool gains_by_quantizing(const Problem& problem, const MatmulPlan& plan, const Device& device);

}  // namespace jq::cuda
