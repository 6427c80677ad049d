"""`quantize_model` with an example, on Tunix's models as PyPI has them."""

import dataclasses
import inspect
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxquant as jq

from support import hlo, tunix
from support.checks import relative_error
from support.programs import normal

nnx = pytest.importorskip("flax.nnx")

import flax  # noqa: E402

from jaxquant.flax import quantize_model, requantize  # noqa: E402

# Tunix calls much that JAX and Flax have deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::UserWarning")

CLASSES = {"qwen3": "Qwen3", "gemma3": "Gemma3", "gemma4": "Gemma4"}
REAL = ["qwen3_8b", "qwen3_30b_a3b", "gemma3_4b_it", "gemma4_26b_a4b", "gemma4_e2b"]
SMALL = {"num_layers": 2, "embed_dim": 64, "hidden_dim": 96, "num_heads": 2, "head_dim": 32}
SMALL |= {"num_kv_heads": 1, "vocab_size": 50, "num_embed": 50, "param_dtype": jnp.float32}
SMALL |= {"global_key_size": 32, "num_global_kv_heads": 1, "sliding_window_size": 16}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "expert_dim": 48, "moe_dense_hidden_dim": 96}
TOKENS = np.arange(3, 15, dtype=np.int32).reshape(2, 6)
EXAMPLE = TOKENS, np.tile(np.arange(6), (2, 1)), None, np.tile(np.tri(6, dtype=bool), (2, 1, 1))


@pytest.fixture(autouse=True)
def without_a_mesh():
    """Tunix turns this off as it is imported, and the other tests need it on."""
    with nnx.use_eager_sharding(False), flax.config.temp_flip_flag("always_shard_variable", False):
        yield


def builder(name, **changes):
    family = name.partition("_")[0]
    module = tunix.load(f"models.{family}.model")
    config = getattr(module.ModelConfig, name)()
    config = dataclasses.replace(config, **{k: v for k, v in changes.items() if hasattr(config, k)})
    return lambda: getattr(module, CLASSES[family])(config, rngs=nnx.Rngs(0))


def tiny(name, seed=0):
    """Tunix starts some weights at zero, so all are drawn here."""
    build = builder(name, **SMALL, **(EXPERTS if name.endswith(("a3b", "a4b")) else {}))
    graph, state = nnx.split(nnx.eval_shape(build))

    def draw(path, leaf):
        values = normal(*leaf.shape, seed=seed + sum(jax.tree_util.keystr(path).encode()))
        return jnp.asarray(values / 8 if leaf.ndim > 1 else 1 + values / 10)

    return nnx.merge(graph, jax.tree.map_with_path(draw, state))


@jax.jit
def logits_of(model):
    return model(*EXAMPLE)[0]


def greedy(model):
    """The tokens and the logits of Tunix's own sampler, with the model's own cache."""
    sampler, config = tunix.load("generate.sampler"), model.config
    tokenizer = types.SimpleNamespace(
        encode=lambda text: [int(word) for word in text.split()],
        decode=str,
        bos_id=lambda: 1,
        eos_id=lambda: 99,
        pad_id=lambda: 0,
    )
    cache = sampler.CacheConfig(16, config.num_layers, config.num_kv_heads, config.head_dim)
    prompt = " ".join(map(str, TOKENS[0, :3]))
    out = sampler.Sampler(model, tokenizer, cache)(prompt, 3, max_prompt_length=4)
    return np.asarray(out.tokens[0])


@pytest.mark.parametrize("name", REAL[:4])
def test_a_tiny_model_gives_close_logits_and_decodes_in_its_own_sampler(name):
    model = tiny(name)
    exact, signature = logits_of(model), inspect.signature(model.__call__)
    report = quantize_model(model, "int8", example=EXAMPLE)
    assert all("embed" in path or "router" in path for path in report.left), report
    assert inspect.signature(model.__call__) == signature

    compiled = logits_of.lower(model).compile()
    assert relative_error(np.asarray(compiled(model)), exact) < 0.08
    assert ("ragged_matmul" in hlo.kernels(compiled)) == (name == "gemma4_26b_a4b")

    # Each token from the cache is the likeliest one in a whole pass.
    drawn = greedy(model)
    tokens = np.tile(np.concatenate([[1], TOKENS[0, :3], drawn[:2]]), (2, 1))
    whole = np.asarray(jax.jit(lambda model: model(tokens, *EXAMPLE[1:])[0])(model))[0, 3:]
    assert len(drawn) == 3
    assert (whole.max(-1) - whole[range(3), drawn] < 0.05 * whole.std()).all()


@pytest.mark.parametrize("name", REAL)
def test_all_the_weights_of_a_real_config_are_found(name):
    """Six layers hold every kind that Gemma has. Qwen's are all alike."""
    build = builder(name, num_layers=1 if name.startswith("qwen") else 6, frac_shared_layers=0)
    sizes = {}

    def convert():
        model = build()
        state = nnx.to_flat_state(nnx.state(model, nnx.Param))
        sizes.update({".".join(map(str, path)): v.size for path, v in state if v.ndim > 1})
        return quantize_model(model, "fp8", example=EXAMPLE)

    report = jax.eval_shape(convert)
    wanted = [path for path in sizes if "embedding" not in path and "router" not in path]
    assert sum(sizes[path] for path in report.converted) >= 0.99 * sum(map(sizes.get, wanted))
    assert report.share == pytest.approx(
        sum(map(sizes.get, report.converted)) / sum(sizes.values())
    )


def test_without_an_example_it_warns_and_names_the_option():
    with pytest.warns(UserWarning, match="has only .* With example="):
        report = quantize_model(tiny("qwen3_30b_a3b"), "int8")
    assert "tunix.models.qwen3.model.Einsum is not" in report.left["lm_head"]


def test_a_rollout_model_is_refreshed_from_its_trainer():
    rollout, trainer, fresh = tiny("qwen3_8b"), tiny("qwen3_8b", 1), tiny("qwen3_8b", 1)
    for model in (rollout, fresh):
        quantize_model(model, "int8", example=EXAMPLE)
    logits_of(rollout)
    requantize(rollout, trainer)
    with jax.no_tracing(True):
        np.testing.assert_array_equal(logits_of(rollout), logits_of(fresh))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_30b_a3b", "gemma4_26b_a4b"])
def test_a_model_with_experts_trains_with_the_bits_of_its_rollout(name):
    graph, state = nnx.split(tiny(name))

    def loss(state):
        return jax.nn.logsumexp(nnx.merge(graph, state)(*EXAMPLE)[0], -1).mean()

    trainer = jq.quantize_fn(loss, "int8", backward="int8")
    compiled = jax.jit(jax.value_and_grad(trainer)).lower(state).compile()
    (value, got), exact = compiled(state), jax.jit(jax.grad(loss))(state)
    rollout = jax.jit(jq.quantize_fn(loss))(jq.quantize_params(loss, state, scheme="int8")[0])
    np.testing.assert_allclose(value, rollout, 1e-6)
    assert relative_error(*(np.asarray(ravel_pytree(each)[0]) for each in (got, exact))) < 0.15
    assert name.startswith("qwen") or "segmented_matmul" in hlo.kernels(compiled)
