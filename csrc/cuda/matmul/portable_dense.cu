#include "cuda/matmul/portable_kernel.cuh"

namespace jq::cuda {
template Status run_portable(const PlainProduct&, const MatmulPlan&, const Queue&);
template Status run_portable(const GatedProduct&, const MatmulPlan&, const Queue&);
}  // namespace jq::cuda
