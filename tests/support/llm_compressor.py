"""Writes checkpoints with llm-compressor: `python llm_compressor.py (SOURCE OUT SCHEME)...`."""

import sys
from pathlib import Path

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

CALIBRATION = Path(__file__).parents[1] / "data" / "calibration.txt"
IGNORE = ["re:.*lm_head", "embed_out", r"re:.*\.gate$", "re:.*vision_tower", "re:.*projector"]


def write(source, out, scheme):
    sees = hasattr(AutoConfig.from_pretrained(source), "vision_config")
    auto_class = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    with load_quantizable_moe(auto_class):  # which takes fused experts apart
        model = auto_class.from_pretrained(source, dtype="auto")
    tokenizer = AutoTokenizer.from_pretrained(source)
    calibration = {}
    if scheme == "FP8":  # its activation scales are static
        calibration = {
            "dataset": Dataset.from_dict(dict(tokenizer([CALIBRATION.read_text()]))),
            "num_calibration_samples": 1,
            "pipeline": "basic",
        }
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=IGNORE)
    oneshot(model=model, processor=tokenizer, recipe=recipe, **calibration)
    model.save_pretrained(out, save_compressed=True)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    for start in range(1, len(sys.argv), 3):
        write(*sys.argv[start : start + 3])
