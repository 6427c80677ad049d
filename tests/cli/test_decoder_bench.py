"""The decoder benchmark's logic, on a tiny model. Nothing here depends on a time."""

import json

import jax
import numpy as np
import pytest

from jaxquant._cli.benchmark import command, decoder_moe, decoder_suite
from jaxquant._cli.benchmark.cases import Case, Setting
from jaxquant._cli.benchmark.decoder_runner import DecoderRunner
from jaxquant.decoder import Decoder
from jaxquant.decoder._config import Config, Routing

TINY = Config(64, 256, 256, layers=2, heads=4, kv_heads=2, head_dim=64, context=512)


def test_the_float_peer_runs_on_xlas_own_products():
    def program(precision):
        model = decoder_suite.random_decoder(TINY, precision)
        return jax.jit(Decoder.__call__).lower(model, np.zeros((1, 2), np.int32)).as_text()

    assert "@jaxquant_" not in program("bfloat16")
    assert "@jaxquant_" in program("int8")


def test_times_and_sizes_are_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(decoder_suite, "LLAMA_3_8B", TINY)
    cases = list(decoder_suite.cases(Setting(gpu=True, torch=False)))
    chosen = [case for case in cases if case.name.endswith(("32x1 decode int8", "bytes int8"))]
    assert command.run(Setting(gpu=False, torch=False), chosen, tmp_path / "out.json", "")
    document = json.loads((tmp_path / "out.json").read_text())
    decoding, memory = document["cases"]
    assert decoding["jaxquant"]["microseconds"] > 0
    assert memory["peers"]["bfloat16"]["megabytes"] == 2 * 2 * 256 * (6 * 256) / 1e6
    assert memory["peers"]["bfloat16"]["ratio"] == pytest.approx(2 * 256 / (256 + 8))


@pytest.mark.parametrize("shape", [(1, 1), (1, 8)])
def test_a_decoder_with_other_results_is_not_timed(shape):
    other = decoder_suite.contestant("ours", TINY._replace(mlp_width=128), "int8")
    peer = decoder_suite.contestant("float", TINY, "bfloat16")
    ((row,),) = DecoderRunner([Case("decoder", shape, "", other, (peer,))]).rows()
    assert row.ours.status == "wrong"


@pytest.mark.parametrize("shape", [(3, 1), (1, 8)])
def test_a_sparse_decoder_is_charged_for_the_experts_that_it_uses(shape, monkeypatch):
    config = TINY._replace(model_type="qwen3_moe", routing=Routing(16, 2, 64, normalised=True))
    monkeypatch.setattr(decoder_moe, "QWEN3_30B_A3B", config)
    monkeypatch.setattr(decoder_moe, "_COPIED_BYTES", 2**10)
    monkeypatch.setattr(decoder_moe, "_CHECKED_BLOCKS", 1)
    case = next(decoder_moe.cases(Setting(gpu=True, torch=False)))._replace(shape=shape)
    ((row,),) = decoder_moe.MoeDecoderRunner([case]).rows()
    (_, used), (_, megabytes) = row.facts
    assert 2 < used <= 2 * max(shape)
    assert megabytes > 2 * used * 3 * 64 * 256 / 1e6
    assert row.ratio("copy") > 0
