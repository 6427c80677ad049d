"""`jaxquant compare`: what each scheme costs a model, on the user's text."""

import argparse
import itertools
import math
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

from jaxquant._api.weights import SCHEMES
from jaxquant._basics.extras import progress, require
from jaxquant._basics.files import replacing
from jaxquant._basics.groups import PER_ROW, group_counts
from jaxquant._cli import accuracy
from jaxquant._cli.arguments import UsageError, add_skip, count, model_parser, writable_file
from jaxquant._cli.linear_layers import Choice, choose_layers
from jaxquant._cli.tokenizer import Tokenizer
from jaxquant.checkpoint._reader import Reader
from jaxquant.checkpoint._shards import Entry
from jaxquant.checkpoint._source import CheckpointError, Source, read_prefixes
from jaxquant.decoder import Decoder
from jaxquant.decoder._config import Config
from jaxquant.decoder._config_file import read_config
from jaxquant.decoder._loading import open_decoder, read_decoder
from jaxquant.decoder._tensors import sparse_module

WINDOW = 512
_WORST_LAYERS = 5
_PLOT_FORMATS = (".png", ".svg", ".pdf")
_SHARED_FIELDS = ("model_type", "vocabulary", "width", "layers", "causal")

Opened = tuple[Reader, Config]


class Result(NamedTuple):
    name: str
    megabytes: float
    perplexity: float
    kl: float
    layer_errors: dict[str, float]


def _megabytes(reader: Reader, scheme: str | None = None, quantized: Container[str] = ()) -> float:
    """Of the checkpoint, as it is or as `convert` would write it."""

    def size(entry: Entry) -> int:
        own = reader.schemes.get(entry.name)
        if not (own or (scheme and entry.name in quantized)):
            return entry.nbytes
        group = (own.weight_group or PER_ROW) if own else SCHEMES[str(scheme)][1]
        return math.prod(entry.shape) + 4 * math.prod(group_counts(entry.shape, group))

    return 1e-6 * sum(map(size, reader.entries.values()))


def _by_stored_names(reader: Reader, errors: dict[str, float], skip: set[str]) -> dict[str, float]:
    """The layers that are not skipped, under the names that `--skip` would know them by."""
    found = {}
    for layer, error in errors.items():
        weight = f"{layer}.weight"
        if layer.endswith(accuracy.EXPERTS):
            layer = sparse_module(reader, int(layer.split(".")[2])) + ".experts"
            weight = reader.experts[layer].names[0]
        if weight not in skip:
            found[layer] = error
    return found


def measure(
    floats: Opened, tokens: list[int], schemes: list[str], choice: Choice, others: list[Opened]
) -> list[Result]:
    """The float model's result comes first. Only one model is in memory at a time."""
    (reader, config), skip = floats, set(choice.floats)
    windows = accuracy.windows_of(tokens, min(WINDOW, config.context))
    model = read_decoder(reader, config, lay_out=lambda weight: weight)
    exact = accuracy.Reading.of(model, progress(windows, "Float"))
    errors = accuracy.layer_errors(model, schemes, progress(windows, "Layers"))
    losses = accuracy.perplexity_and_kl(exact, exact, windows)
    results = [Result(model._embedding.dtype.name, _megabytes(reader), *losses, {})]
    del model

    def losses_of(name: str, model: Decoder) -> tuple[float, float]:
        found = accuracy.Reading.of(model, progress(windows, name))
        return accuracy.perplexity_and_kl(exact, found, windows)

    for scheme in schemes:
        losses = losses_of(scheme, read_decoder(reader, config, scheme, skip=skip))
        size = _megabytes(reader, scheme, set(choice.quantized))
        results.append(
            Result(scheme, size, *losses, _by_stored_names(reader, errors[scheme], skip))
        )
    for other in others:
        name = other[0].source_name
        results.append(
            Result(name, _megabytes(other[0]), *losses_of(name, read_decoder(*other)), {})
        )
    return results


def _open_other(name: str, config: Config) -> Opened:
    source = Source(name)
    theirs = read_config(source)
    for field in _SHARED_FIELDS:
        if (own := getattr(theirs, field)) != getattr(config, field):
            cause = f"is of another model: its {field} is {own}, not {getattr(config, field)}"
            raise CheckpointError(source.name, cause)
    return open_decoder(source, to_quantize=False)


def _print(results: list[Result]) -> None:
    width = max(9, *(len(result.name) for result in results)) + 1
    print(f"{'':<{width}}{'size':>12}{'perplexity':>12}{'KL':>10}")
    for name, megabytes, perplexity, kl, _ in results:
        print(f"{name:<{width}}{megabytes:>9.1f} MB{perplexity:>12.3f}{kl:>10.4f}")
    print("\nLayers that lose most (the relative error of each one's output):")
    for result in (result for result in results if result.layer_errors):
        print(result.name)
        worst = sorted(result.layer_errors.items(), key=lambda pair: -pair[1])
        for layer, error in worst[:_WORST_LAYERS]:
            print(f"  {layer:<40}{error:>7.2%}")


def _plot(results: list[Result], title: str, path: Path, suffix: str) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(11, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    whole, by_layer = figure.subplots(1, 2, width_ratios=(2, 3))
    for index, (name, megabytes, perplexity, kl, errors) in enumerate(results):
        label = f"{name}\n{megabytes:.0f} MB\nppl {perplexity:.2f}"
        whole.bar_label(whole.bar(label.replace("$", r"\$"), kl, color=f"C{index}"), fmt="%.4f")
        if errors:
            blocks = [int(layer.split(".")[2]) for layer in errors]
            percent = [100 * error for error in errors.values()]
            by_layer.plot(blocks, percent, ".", color=f"C{index}", label=name)
    whole.set(ylabel="KL from the float model (nats a token)")
    by_layer.set(xlabel="block", ylabel="error of each layer's output (%)", ylim=(0, None))
    by_layer.legend()

    try:
        with replacing(path) as draft:
            figure.savefig(draft, format=suffix[1:], dpi=120)
    except OSError as error:
        raise UsageError(f"--plot: cannot write {path}: {error.strerror}") from error


def run(arguments: argparse.Namespace) -> int:
    if arguments.max_tokens < 2:
        raise UsageError(f"--max-tokens: must be at least 2, got {arguments.max_tokens}")
    plot, suffix = None, Path(arguments.plot or "").suffix.lower()
    if arguments.plot is not None:
        if suffix not in _PLOT_FORMATS:
            raise UsageError(f"--plot: {arguments.plot} must end in {' or '.join(_PLOT_FORMATS)}")
        plot = writable_file("--plot", arguments.plot)
        require("matplotlib", "plot")
    text = read_prefixes(Path(arguments.text))
    start = next(text)  # so that a bad file is refused before anything is downloaded
    source = Source(arguments.source, arguments.revision)
    config = read_config(source)
    if not config.causal:
        cause = "is_causal is false, and a model that sees the next token has no perplexity"
        raise CheckpointError(source.config_path, cause)
    tokenizer = Tokenizer(source, config.vocabulary)
    tokens = tokenizer.encode_start(itertools.chain([start], text), arguments.max_tokens + 1)
    used = tokens[: arguments.max_tokens]
    if len(used) < 2:
        raise CheckpointError(arguments.text, f"gives {len(used)} tokens, and it takes at least 2")
    floats = open_decoder(source, to_quantize=True)
    choice = choose_layers(floats[0], arguments.skip)
    others = [_open_other(name, config) for name in dict.fromkeys(arguments.against)]

    extent = f"{len(used)}" if used == tokens else f"the first {len(used)}"
    title = f"{source.name}, on {extent} tokens of {arguments.text}"
    print(title, end="\n\n", flush=True)
    results = measure(floats, used, [*dict.fromkeys(arguments.scheme or SCHEMES)], choice, others)
    for result in results:
        if math.isnan(result.perplexity) or math.isnan(result.kl):
            cause = f"the model's logits are not finite in {result.name}"
            raise CheckpointError(source.name, cause)
    _print(results)
    if plot:
        _plot(results, title, plot, suffix)
    return 0


def add_parser(commands: Any) -> None:
    parser = model_parser(commands, "compare", "what each scheme costs this model in accuracy")
    add = parser.add_argument
    add("--text", required=True, metavar="FILE", help="text like that which the model will see")
    add("--scheme", choices=SCHEMES, action="append", help="may be repeated (default: all)")
    add_skip(parser)
    summary = "also measure this checkpoint of the same model; may be repeated"
    add("--against", action="append", default=[], metavar="CHECKPOINT", help=summary)
    add("--max-tokens", type=count, default=2048, metavar="N", help="default: %(default)s")
    add("--plot", metavar="FILE", help=f"also save a plot: {', '.join(_PLOT_FORMATS)}")
    parser.set_defaults(run=run)
