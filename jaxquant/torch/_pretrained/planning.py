"""Decides, from shapes alone, which layers of a model take 8-bit weights from which tensors."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from jaxquant._api.weights import SCHEMES
from jaxquant._basics.groups import PER_ROW, WEIGHT_BLOCK
from jaxquant.checkpoint._reader import Reader
from jaxquant.torch._extended import DOWN, GATE_UP, Form
from jaxquant.torch._pretrained.renaming import Step
from jaxquant.torch._survey import routers, survey

_SCHEME_NAMES = {fields: name for name, fields in SCHEMES.items()}
_HEAD = re.compile(r"classifier|head$|^cls$")


class Plan(NamedTuple):
    layers: dict[str, tuple[Form, str]]  # by path: how each runs, and its scheme
    steps: list[Step]  # which fill those layers
    floats: dict[str, Step]  # the float parameters that transformers cannot fill
    dequantized: list[str]  # those of them that are stored in 8 bits


def path_of(key: str) -> str:
    return key.rpartition(".")[0]


def _heads(model: Any) -> set[str]:
    """The output embedding, and such layers as a classifier, which the outermost module holds."""
    output = model.get_output_embeddings()
    inside = set(output.modules()) if isinstance(output, nn.Module) else set()
    for name, child in model.named_children():
        if isinstance(child, nn.Linear) or _HEAD.search(name):
            inside.update(child.modules())
    modules = model.named_modules(remove_duplicate=False)
    return {path for path, module in modules if module in inside}


def layers_to_quantize(model: Any, scheme: str) -> dict[str, str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    return dict.fromkeys(modules.keys() - _heads(model) - routers(modules), scheme)


def is_fused(reader: Reader, name: str) -> bool:
    """Whether the reader gives this tensor as `[E, N, K]`, whichever way it is stored."""
    return path_of(name) in reader.experts and name.endswith((GATE_UP, DOWN))


def _stored_scheme(reader: Reader, step: Step, form: Form) -> str | None:
    """The scheme in which this step's codes can be used as they are, if there is one."""
    first, *others = step.sources
    scheme = reader.schemes.get(first)
    if scheme is None or any(reader.schemes.get(name) != scheme for name in others):
        return None
    # A scale for each row would become one for each column.
    if (step.transposes or form.transposed) and not (step.regroups or is_fused(reader, first)):
        return None
    group = WEIGHT_BLOCK if scheme.weight_group == WEIGHT_BLOCK else PER_ROW
    return _SCHEME_NAMES[scheme.dtype, group]


def _untie(model: Any, reader: Reader, steps: Sequence[Step]) -> list[Step]:
    """A tie needs a parameter, so each side of an 8-bit one gets the stored weight for itself."""
    by_key = {step.key: step for step in steps}
    for pair in list(model.all_tied_weights_keys.items()):
        stored = [by_key[key] for key in pair if key in by_key]
        if any(name in reader.schemes for step in stored for name in step.sources):
            del model.all_tied_weights_keys[pair[0]]
            by_key |= {key: stored[0]._replace(key=key) for key in pair if key not in by_key}
    return list(by_key.values())


def _outputs(model: Any, reader: Reader, step: Step) -> list[str]:
    def blank(name: str) -> torch.Tensor:
        return torch.empty(reader.entries[name].shape, device="meta")

    made = step.run(blank, model)
    for key, tensor in made.items():
        if tensor.shape != (shape := model.get_parameter_or_buffer(key).shape):
            raise reader.entries[next(iter(step.sources))].error(
                f"gives {key} the shape {list(tensor.shape)}, but the model's is {list(shape)}"
            )
    return list(made)


def make_plan(model: Any, reader: Reader, steps: Sequence[Step], wanted: dict[str, str]) -> Plan:
    """`wanted` has the scheme of each layer that is to be quantised from floats."""
    steps = _untie(model, reader, steps)
    tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
    forms, _ = survey(dict(model.named_modules(remove_duplicate=False)), {}, extended=True)
    outputs = {step.key: _outputs(model, reader, step) for step in steps}
    is_8_bit = {step.key: not reader.schemes.keys().isdisjoint(step.sources) for step in steps}

    schemes: dict[str, str | None] = {}  # by parameter
    for step in steps:
        for key in outputs[step.key]:
            path, _, name = key.rpartition(".")
            if (form := forms.get(path)) and name in form.layouts and key not in tied:
                stored = _stored_scheme(reader, step, form)
                schemes[key] = stored if is_8_bit[step.key] else wanted.get(path)

    # A layer takes all its weights in one scheme, and a step serves only such layers, or none.
    together = [[f"{path}.{name}" for name in form.layouts] for path, form in forms.items()]
    together += outputs.values()
    while mixed := [keys for keys in together if len(set(map(schemes.get, keys))) > 1]:
        schemes |= dict.fromkeys(key for keys in mixed for key in keys)

    layers = {path_of(key): (forms[path_of(key)], s) for key, s in schemes.items() if s}
    others = [s for s in steps if (is_8_bit[s.key] or s.regroups) and not schemes.get(s.key)]
    floats = {key: step for step in others for key in outputs[step.key]}
    return Plan(
        layers,
        [step for step in steps if schemes.get(step.key)],
        floats,
        [key for key, step in floats.items() if is_8_bit[step.key]],
    )
