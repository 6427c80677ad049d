"""transformers in 8 bits. scripts/check_extras.py runs this with only `transformers` installed."""

import torch
import transformers

from jaxquant.torch import from_pretrained, save_pretrained

torch.manual_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
floats = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, **experts))
floats.save_pretrained("float")

model, tokens = from_pretrained("float", "fp8"), torch.arange(8)[None]
assert model.model.layers[0].mlp.experts.down_proj_codes.dtype == torch.float8_e4m3fn
exact, found = floats(tokens).logits, model(tokens).logits
assert 0 < (found - exact).norm() < 0.1 * exact.norm()
save_pretrained(model, "saved")
assert torch.equal(from_pretrained("saved")(tokens).logits, found)
