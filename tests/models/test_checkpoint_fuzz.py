"""A damaged config gives the weights that were stored, or one line that says what is wrong."""

import copy
import json
import os
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxquant import checkpoint
from jaxquant.checkpoint import _patterns
from jaxquant.checkpoint._schemes import rules_of
from jaxquant.checkpoint._source import Source

from support.checkpoints import QUERY, VARIANTS, tiny_llama
from support.checks import assert_same_bits

KEYS = ("strategy", "group_size", "dynamic", "symmetric", "num_bits", "type", "format", "targets")
KEYS += ("ignore", "weights", "input_activations", "weight_block_size", "sparsity_config")
WORDS = ("tensor", "channel", "token", "block", "group", "int", "float", "fp8", "static", "dynamic")
WORDS += ("Linear", "lm_head", QUERY, "compressed-tensors", "128x128", "\ud800", "a\nb", "\0")
PATTERN_PARTS = (
    *".*+?()[]|\\^$",
    "mlp",
    "(?i)",
    "(?<=",
    "{2}",
    "{99999999999}",
    "\\1",
    "[[",
    "(?a)",
)

patterns = st.lists(st.sampled_from(PATTERN_PARTS), max_size=5).map(lambda p: "re:" + "".join(p))
scalars = st.sampled_from((None, True, False, 0, 1, -1, 8, 128, 10**400, *WORDS)) | st.floats()
values = st.lists(patterns, max_size=2) | st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=4,
)


def places(document):
    """Every object or list in the document, with each of its keys."""
    keys = list(document) if isinstance(document, dict) else range(len(document))
    for key in keys:
        yield document, key
        if isinstance(document[key], dict | list):
            yield from places(document[key])


def damage(draw, document):
    parent, key = draw(st.sampled_from(list(places(document))))
    action = draw(st.sampled_from(["set", "set", "add", "delete"]))
    if action == "delete" and parent is not document:
        del parent[key]
    elif action == "add" and isinstance(parent, dict):
        parent[draw(st.sampled_from(KEYS))] = draw(values)
    else:
        parent[key] = draw(values)


def refusal(folder):
    with pytest.raises(checkpoint.CheckpointError) as caught:
        checkpoint.load(folder)
    return str(caught.value)


def assert_loads_or_is_refused(folder, tiny):
    try:
        loaded = checkpoint.load(folder)
    except checkpoint.CheckpointError as error:
        message = str(error)
    else:
        assert set(loaded.activations) == {f"{layer}.weight" for layer in tiny.layers}
        for layer, (expected, _, _) in tiny.layers.items():
            got = loaded.tensors[f"{layer}.weight"]
            assert got.group == expected.group or got.scale.size == 1
            assert_same_bits(np.asarray(got.values), expected.values)
            assert_same_bits(np.asarray(got.scale), expected.scale)
        return
    assert message.startswith(str(folder))
    assert "\n" not in message


def fuzz(dice, examples, check):
    settings = hypothesis.settings(max_examples=examples)
    hypothesis.seed(dice.seed())(settings(hypothesis.given(st.data())(check)))()


@pytest.mark.parametrize("variant", ["mixed", "fp8-block", "int8-asymmetric", "method-fp8-static"])
def test_damaged_fields(dice, variant, tmp_path):
    tiny = VARIANTS[variant]()
    tiny.save(tmp_path)

    def check(drawn):
        config = copy.deepcopy({"quantization_config": tiny.config["quantization_config"]})
        for _ in range(drawn.draw(st.integers(1, 3))):
            damage(drawn.draw, config)
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert_loads_or_is_refused(tmp_path, tiny)

    fuzz(dice, 80, check)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_damaged_bytes(dice, name, tmp_path):
    tiny = VARIANTS["int8"]()
    path = tiny.save(tmp_path, 2) / name
    whole = path.read_bytes()

    def check(drawn):
        start, length = drawn.draw(st.integers(0, len(whole))), drawn.draw(st.integers(0, 9))
        path.write_bytes(
            whole[:start] + drawn.draw(st.binary(max_size=3)) + whole[start + length :]
        )
        assert_loads_or_is_refused(tmp_path, tiny)

    fuzz(dice, 60, check)


BACKTRACKING = json.dumps(r"re:(.|..|...)*(.|..)*(.*)*\1\2[!?]")


def save_with_ignore(folder, text):
    tiny = VARIANTS["int8"]().compress(ignore=["HERE"])
    path = tiny.save(folder) / "config.json"
    path.write_text(path.read_text().replace('"HERE"', text))
    return folder


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param("9" * 5000, "not valid JSON", id="long_number"),
        pytest.param("[" * 10**6, "not valid JSON", id="deep_list"),
        pytest.param('"re:a{99999999999}"', "bad pattern", id="large_count"),
        pytest.param(f'"re:{"(" * 5000}{")" * 5000}"', "bad pattern", id="deep_pattern"),
        pytest.param('"re:(?a)(?u)"', "bad pattern", id="flags"),
        pytest.param('"re:(a{9999}){9999}"', "bad pattern", id="unrolled_counts"),
        pytest.param(f'"re:{"(" * 40}a{")+" * 40}"', "bad pattern", id="unrolled_groups"),
        pytest.param(BACKTRACKING, "takes too long", id="backtracking"),
    ],
)
def test_hostile_text(text, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(_patterns, "MOST_SECONDS", 0.05)
    message = refusal(save_with_ignore(tmp_path, text))
    assert message.startswith(f"{tmp_path}/config.json: ")
    assert cause in message


def test_no_depth_of_nesting_escapes_the_check(tmp_path):
    """JSON that can just be read is too deep to be quoted in a message."""
    path = save_with_ignore(tmp_path, '"HERE"') / "config.json"
    text = path.read_text()
    for depth in range(800, 1000):
        path.write_text(text.replace('"HERE"', "[" * depth + "]" * depth))
        assert refusal(tmp_path).startswith(f"{path}: ")


def test_patterns_time_out_outside_the_main_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(_patterns, "MOST_SECONDS", 0.05)
    with ThreadPoolExecutor() as pool:
        assert (
            "takes too long"
            in pool.submit(refusal, save_with_ignore(tmp_path, BACKTRACKING)).result()
        )


def test_a_long_list_of_names_is_not_searched_for_each_layer(tmp_path):
    """As in a mixture of experts. A search would take 10**10 comparisons."""
    layers = [f"experts.{i}" for i in range(100_000)]
    tiny = VARIANTS["int8"]()
    tiny.config["quantization_config"]["ignore"] = layers[1:]
    rules = rules_of(Source(tiny.save(tmp_path)))
    assert [layer for layer in layers if rules.scheme_of(layer)] == layers[:1]


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_pipe_is_not_waited_for(name, tmp_path):
    path = tiny_llama().save(tmp_path) / name
    path.unlink()
    os.mkfifo(path)
    assert refusal(tmp_path) == f"{path}: is not a regular file"


@pytest.mark.parametrize("shape", [[0, 2**62, 4], [0] * 70], ids=["long_axes", "many_axes"])
def test_an_empty_tensor_of_an_impossible_shape(shape, tmp_path):
    header = json.dumps({"t": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    path = tiny_llama().save(tmp_path) / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    assert refusal(tmp_path).startswith(f"{path}: t has shape")
