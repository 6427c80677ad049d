#include "cuda/matmul/hopper_launch.cuh"

namespace jq::cuda {
template Status run_hopper<Math::kFp8Fast>(const PlainProduct&, const MatmulPlan&, const Queue&);
}
