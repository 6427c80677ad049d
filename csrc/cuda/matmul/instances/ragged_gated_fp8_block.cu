#include "cuda/matmul/hopper_launch.cuh"

namespace jq::cuda {
template Status run_hopper<Math::kFp8Block>(const Ragged<GatedProduct>&, const MatmulPlan&,
                                            const Queue&);
}
