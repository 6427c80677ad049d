"""Writes checkpoints with llm-compressor: `python llm_compressor.py SOURCE OUT SCHEME...`."""

import sys
from pathlib import Path

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

CALIBRATION = Path(__file__).parents[1] / "data" / "calibration.txt"


def write(source, out, scheme):
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    tokenizer = AutoTokenizer.from_pretrained(source)
    calibration = {}
    if scheme == "FP8":  # its activation scales are static
        calibration = {
            "dataset": Dataset.from_dict(dict(tokenizer([CALIBRATION.read_text()]))),
            "num_calibration_samples": 1,
            "pipeline": "basic",
        }
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    oneshot(model=model, processor=tokenizer, recipe=recipe, **calibration)
    model.save_pretrained(out, save_compressed=True)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    source, out, *schemes = sys.argv[1:]
    for scheme in schemes:
        write(source, Path(out, scheme), scheme)
