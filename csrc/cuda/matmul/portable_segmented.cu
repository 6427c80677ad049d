#include "cuda/matmul/portable_kernel.cuh"

namespace jq::cuda {
template Status run_portable(const SegmentedProduct&, const MatmulPlan&, const Queue&);
}
