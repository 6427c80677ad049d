#include "cuda/matmul/hopper_launch.cuh"

namespace jq::cuda {
template Status run_hopper<Math::kFp8Block>(const Ragged<PlainProduct>&, const MatmulPlan&,
                                            const Queue&);
}
