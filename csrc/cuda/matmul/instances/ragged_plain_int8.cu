#include "cuda/matmul/hopper_launch.cuh"

namespace jq::cuda {
template Status run_hopper<Math::kInt8>(const Ragged<PlainProduct>&, const MatmulPlan&,
                                        const Queue&);
}
