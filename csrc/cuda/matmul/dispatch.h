// Runs a product in two steps, between which a ragged one has its schedule written.
#pragma once

#include "cuda/matmul/plan.h"

namespace jq::cuda {

// `forced`, unless empty, is the text of a plan to take instead of the cost model's.
template <class Product>
Status plan_product(Product& product, std::string_view forced, const Device& device,
                    MatmulPlan& plan);

// For a ragged product, `b_is_ready` speaks of the schedule too.
template <class Product>
Status run_product(Product product, const MatmulPlan& plan, const Queue& queue);

}  // namespace jq::cuda
