"""Tiny random transformers models, and the checkpoints that llm-compressor writes from them."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import CONTEXT, VOCABULARY, add_tokenizer

# Every width is a multiple of 128, as transformers needs for blocks.
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
_GROUPED = {**_TEXT, "num_key_value_heads": 2, "head_dim": 64}
_ROUTED = {**_GROUPED, "num_experts_per_tok": 2}
_VISION = {"hidden_size": 32, "intermediate_size": 64, "image_size": 8, "patch_size": 4}
_VISION |= {"model_type": "clip_vision_model", "num_hidden_layers": 2, "num_attention_heads": 2}

CONFIGS = {
    "llama": _GROUPED,
    "qwen2": {**_GROUPED, "tie_word_embeddings": True},
    "qwen3": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 8},
    "qwen3_moe": {
        **_ROUTED,
        "num_experts": 4,
        "moe_intermediate_size": 128,
        "norm_topk_prob": True,
    },
    "mixtral": {**_ROUTED, "num_local_experts": 4},
    "gpt_neox": _TEXT,
    "llava": {
        "text_config": {"model_type": "llama", **_GROUPED},
        "vision_config": _VISION,
        "image_token_index": 256,
        "image_seq_length": 4,
    },
}

# FP8 has static activations. Each pair costs the tests a second or so.
WRITTEN = [
    ("llama", "FP8"),
    ("qwen2", "W8A8"),
    ("qwen3", "FP8_BLOCK"),
    ("mistral", "FP8_DYNAMIC"),
    ("qwen3_moe", "FP8_DYNAMIC"),
    ("qwen3_moe", "FP8_BLOCK"),
    ("mixtral", "W8A8"),
    ("mixtral", "FP8"),
    ("gpt_neox", "W8A8"),
    ("llava", "FP8_DYNAMIC"),
]


def auto_class(architecture):
    transformers = pytest.importorskip("transformers")
    if architecture == "llava":
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def random_model(architecture, **changes):
    """In float32. Norms and biases are random too, so that leaving one out shows."""
    torch = pytest.importorskip("torch")
    fields = {**CONFIGS.get(architecture, {}), **changes}
    config = pytest.importorskip("transformers").AutoConfig.for_model(architecture, **fields)
    model = auto_class(architecture).from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        spread = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.2
        parameter.data.copy_(noise * spread + is_gain)
    return model


class TinyModels:
    """Makes each folder under `root` when it is first asked for, once for all xdist workers."""

    def __init__(self, root, give_up):
        self._root, self._give_up = Path(root), give_up
        self._root.mkdir(exist_ok=True)
        self._lock = pytest.importorskip("filelock").FileLock(self._root / "lock")

    def __call__(self, architecture, scheme=None):
        """The folder of the float model, or of what llm-compressor wrote. Do not change it."""
        with self._lock:
            if scheme is None:
                return self._floats(architecture)
            assert (architecture, scheme) in WRITTEN
            if not (self._root / "written").exists():
                self._compress()
            return self._root / architecture / scheme

    def _floats(self, architecture):
        folder = self._root / architecture / "float"
        if not (folder / "tokenizer_config.json").exists():
            random_model(architecture).save_pretrained(folder)
            add_tokenizer(folder)
        return folder

    def _compress(self):
        """In one process, as llm-compressor is slow to import and patches transformers."""
        if importlib.util.find_spec("llmcompressor") is None:
            self._give_up("llmcompressor is not installed")
        jobs = [
            (self._floats(name), self._root / name / scheme, scheme) for name, scheme in WRITTEN
        ]
        run_llm_compressor(jobs, self._root)
        (self._root / "written").touch()


def run_llm_compressor(jobs, folder):
    """Each job is a source, a folder for the result, and a scheme."""
    script = Path(__file__).with_name("llm_compressor.py")
    words = [word for job in jobs for word in job]
    subprocess.run([sys.executable, "-P", script, *words], cwd=folder, check=True)
