#include "cuda/matmul/hopper_launch.cuh"

namespace jq::cuda {
template Status run_hopper<Math::kInt8>(const SegmentedProduct&, const MatmulPlan&, const Queue&);
template Status run_hopper<Math::kFp8>(const SegmentedProduct&, const MatmulPlan&, const Queue&);
template Status run_hopper<Math::kFp8Block>(const SegmentedProduct&, const MatmulPlan&,
                                            const Queue&);
}  // namespace jq::cuda
