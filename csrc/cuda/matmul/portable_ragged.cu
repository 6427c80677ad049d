#include "cuda/matmul/portable_kernel.cuh"

namespace jq::cuda {
template Status run_portable(const Ragged<PlainProduct>&, const MatmulPlan&, const Queue&);
template Status run_portable(const Ragged<GatedProduct>&, const MatmulPlan&, const Queue&);
}  // namespace jq::cuda
