"""The commands on a real model. scripts/check_extras.py runs this with only `models` installed."""

import json
import subprocess
import sys
from pathlib import Path

from jaxquant._cli.tokenizer import Tokenizer
from jaxquant.checkpoint._source import Source

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = Path(__file__).parent.parent / "data/prose.txt"
# From transformers, for the question below.
PROMPT_IDS = [
    *(1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407),
    *(19712, 8182, 2, 198, 1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531),
    198,
]


def jaxquant(*arguments):
    return subprocess.check_output(
        [Path(sys.executable).with_name("jaxquant"), *arguments]
    ).decode()


jaxquant("convert", MODEL, "int8", "--scheme", "int8")
question = "--prompt", "What is the capital of France?", "--max-tokens", "8"
answer = json.loads(jaxquant("generate", "int8", *question, "--json"))
assert answer["prompt_ids"] == PROMPT_IDS
assert "Paris" in answer["text"]
assert jaxquant("generate", MODEL, "--scheme", "int8", *question) == answer["text"] + "\n"

table = jaxquant("compare", MODEL, "--text", PROSE, "--scheme", "int8", "--max-tokens", "64")
(kl,) = (float(line.split()[-1]) for line in table.splitlines() if line.startswith("int8 "))
assert 0 < kl < 0.1

tokenizer = Tokenizer(Source("int8"), vocabulary=49152)
ids = tokenizer.encode("naïve 😀 日本")
assert ids == [3546, 46494, 40303, 218, 17097, 241, 115, 40993]
assert list(map(tokenizer.stream(ids[:1]), ids[1:])) == ["ïve", "", " 😀", "", "", " 日", "本"]
