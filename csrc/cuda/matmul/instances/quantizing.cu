#include "cuda/matmul/hopper_launch.cuh"

namespace jq::cuda {

#define JQ_INSTANCES(math)                                                             \
  template Status run_hopper<math>(const Quantizing<PlainProduct>&, const MatmulPlan&, \
                                   const Queue&);                                      \
  template Status run_hopper<math>(const Quantizing<GatedProduct>&, const MatmulPlan&, \
                                   const Queue&);

JQ_INSTANCES(Math::kInt8)
JQ_INSTANCES(Math::kFp8)
JQ_INSTANCES(Math::kFp8Fast)

}  // namespace jq::cuda
