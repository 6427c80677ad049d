#include "cuda/quantize/rows.cuh"

namespace jq::cuda {

template Status run_producer<Producer::kRmsNorm>(const QuantizeParams&, Pass, const Queue&);
template Status run_producer<Producer::kAddRmsNorm>(const QuantizeParams&, Pass, const Queue&);

}  // namespace jq::cuda
