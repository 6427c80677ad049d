#include "cuda/quantize/rows.cuh"

namespace jq::cuda {

Status quantize_rows(const QuantizeParams& p, Pass pass, const Queue& queue) {
  switch (p.producer) {
    case Producer::kPlain: return run_producer<Producer::kPlain>(p, pass, queue);
    case Producer::kSiluMul: return run_producer<Producer::kSiluMul>(p, pass, queue);
    case Producer::kRmsNorm: return run_producer<Producer::kRmsNorm>(p, pass, queue);
    case Producer::kAddRmsNorm: return run_producer<Producer::kAddRmsNorm>(p, pass, queue);
  }
  no_kernel_for("producer");
}

}  // namespace jq::cuda
