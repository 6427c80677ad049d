#include "cuda/matmul/hopper_launch.cuh"

namespace jq::cuda {
template Status run_hopper<Math::kFp8>(const Ragged<GatedProduct>&, const MatmulPlan&,
                                       const Queue&);
}
