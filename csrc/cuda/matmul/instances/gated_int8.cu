#include "cuda/matmul/hopper_launch.cuh"

namespace jq::cuda {
template Status run_hopper<Math::kInt8>(const GatedProduct&, const MatmulPlan&, const Queue&);
}
