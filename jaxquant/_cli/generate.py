"""`jaxquant generate`: text from a checkpoint, greedy or sampled."""

import argparse
import io
import json
import math
import random
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from jaxquant._api.weights import SCHEMES
from jaxquant._cli.arguments import UsageError, count, model_parser
from jaxquant._cli.tokenizer import Tokenizer
from jaxquant.checkpoint._source import CheckpointError, Source
from jaxquant.decoder._config_file import read_config
from jaxquant.decoder._generation import Burst, Choices, Sampling, generate
from jaxquant.decoder._loading import open_decoder, read_decoder

_SEEDS = 2**32


class _Stopwatch:
    """Leaves out each burst that a compilation held up, and the next, which is the first run."""

    def __init__(self) -> None:
        self._tokens, self._seconds = 0, 0.0

    def watch(self, bursts: Iterable[Burst]) -> Iterator[Choices]:
        before, first_run = time.perf_counter(), True
        for burst in bursts:
            now = time.perf_counter()
            if not (burst.waited_for_compiler or first_run):
                self._tokens += len(burst)
                self._seconds += now - before
            before, first_run = now, burst.waited_for_compiler
            yield from burst

    def tokens_per_second(self) -> float | None:
        return self._tokens / self._seconds if self._tokens else None


def _prompt_tokens(arguments: argparse.Namespace, tokenizer: Tokenizer) -> list[int]:
    try:
        arguments.prompt.encode()
    except UnicodeEncodeError as error:
        raise UsageError("--prompt: not UTF-8 text") from error
    tokens = (tokenizer.encode if arguments.raw else tokenizer.encode_chat)(arguments.prompt)
    if not tokens:
        raise UsageError("--prompt: the prompt is empty")
    return tokens


def _describe(tokenizer: Tokenizer, step: Choices, k: int | None) -> dict[str, Any]:
    choices = [
        {"id": token, "text": tokenizer.spell(token), "logprob": logprob}
        for token, logprob in zip(*step, strict=True)
    ]
    return {**choices[0], "top": choices[1:]} if k else choices[0]


def _sampling(arguments: argparse.Namespace) -> tuple[Sampling | None, int | None]:
    """`None` for greedy decoding. Otherwise also the seed, with which the text can be repeated."""
    temperature, top_p, seed = arguments.temperature, arguments.top_p, arguments.seed
    if temperature is not None and not 0 <= temperature < math.inf:
        raise UsageError(f"--temperature: must be a finite number from 0, got {temperature}")
    if top_p is not None and not 0 < top_p <= 1:
        raise UsageError(f"--top-p: must be above 0 and at most 1, got {top_p}")
    if seed is not None and not 0 <= seed < _SEEDS:
        raise UsageError(f"--seed: must be from 0 to {_SEEDS - 1}, got {seed}")
    if temperature == 0 or (temperature is None and top_p is None):
        return None, None
    seed = random.randrange(_SEEDS) if seed is None else seed
    return Sampling(jax.random.key(seed), temperature or 1.0, None if top_p == 1 else top_p), seed


def _print_logprobs(tokens: list[dict[str, Any]]) -> None:
    print()
    for token in tokens:
        cells = (f"{each['text']!r:>14} {each['logprob']:6.2f}" for each in token["top"])
        is_best = token["id"] == token["top"][0]["id"]
        print(*cells, *([] if is_best else [f"  drew {token['text']!r} {token['logprob']:.2f}"]))


def run(arguments: argparse.Namespace) -> int:
    sampling, seed = _sampling(arguments)
    source = Source(arguments.source, arguments.revision)
    config = read_config(source)
    if (arguments.logprobs or 0) > config.vocabulary:
        raise UsageError(f"--logprobs: the model has only {config.vocabulary} tokens")
    tokenizer = Tokenizer(source, config.vocabulary)
    prompt, stops = _prompt_tokens(arguments, tokenizer), tokenizer.stop_tokens()
    if len(prompt) >= config.context:
        raise CheckpointError(
            source.config_path,
            f"the context is {config.context} tokens, and the prompt's {len(prompt)} leave no room",
        )
    max_tokens = min(arguments.max_tokens, config.context - len(prompt))
    scheme = arguments.scheme
    model = read_decoder(*open_decoder(source, to_quantize=scheme is not None), scheme)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    spell = tokenizer.stream(prompt)
    text, tokens, stopwatch = "", [], _Stopwatch()
    finish = "max-tokens" if max_tokens == arguments.max_tokens else "context"
    bursts = generate(model, prompt, max_tokens, arguments.logprobs or 0, sampling)
    for step in stopwatch.watch(bursts):
        if math.isnan(step.logprobs[0]):
            raise CheckpointError(source.name, "the model's logits are not finite")
        tokens.append(_describe(tokenizer, step, arguments.logprobs))
        if step.tokens[0] in stops:
            finish = "stop"
            break
        text += (piece := spell(step.tokens[0]))
        if not arguments.json:
            print(piece, end="", flush=True)

    speed = stopwatch.tokens_per_second()
    if arguments.json:
        result = {"text": text, "finish": finish, "tokens_per_second": speed, "seed": seed}
        print(json.dumps({**result, "prompt_ids": prompt, "tokens": tokens}))
        return 0
    print(flush=True)
    if arguments.logprobs:
        _print_logprobs(tokens)
    rate = f", {speed:.1f} tokens a second on {jax.devices()[0].device_kind}" if speed else ""
    cut = {"max-tokens": "; stopped at --max-tokens", "context": "; the context is full"}
    repeat = "" if seed is None else f"; --seed {seed}"
    print(f"[{len(tokens)} tokens{rate}{cut.get(finish, '')}{repeat}]", file=sys.stderr)
    return 0


def add_parser(commands: Any) -> None:
    parser = model_parser(commands, "generate", "stream text from a checkpoint")
    add = parser.add_argument
    add("--prompt", required=True, metavar="TEXT")
    add("--scheme", choices=SCHEMES, help="quantise a float checkpoint as it is loaded")
    add("--max-tokens", type=count, default=256, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, metavar="T", help="sample, at this temperature (0: greedy)")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that sum to P")
    add("--seed", type=int, metavar="N", help="of the sampling (default: a new one each time)")
    add("--logprobs", type=count, metavar="K", help="show the K likeliest tokens at each step")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--json", action="store_true", help="print one JSON object at the end")
    parser.set_defaults(run=run)
