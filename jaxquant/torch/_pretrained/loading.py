"""Opens a checkpoint, and has transformers build its model around our quantiser."""

import copy
import os
from pathlib import Path
from typing import Any

import transformers

from jaxquant.checkpoint._reader import Reader
from jaxquant.checkpoint._schemes import rules_of
from jaxquant.checkpoint._source import CheckpointError, Source, SourceLike
from jaxquant.torch._pretrained.messages import some_of
from jaxquant.torch._pretrained.quantizer import JaxquantConfig

_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
# With these transformers would read other weights than we do, or cut our layers over devices.
_REFUSED = (
    *("quantization_config", "state_dict", "variant", "gguf_file", "ignore_mismatched_sizes"),
    *("distributed_config", "tp_plan", "tp_size", "device_mesh"),
)
_TASKS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")


def _drop_quantization(config: Any) -> None:
    for name in ("quantization_config", "compression_config"):
        vars(config).pop(name, None)
    for name in config.sub_configs:
        if isinstance(part := getattr(config, name, None), transformers.PreTrainedConfig):
            _drop_quantization(part)


def _model_class(config: Any, trust_remote_code: bool | None) -> Any:
    """The class that the checkpoint was saved from, or else the likeliest one."""
    name = next(iter(config.architectures or ()), "")
    own = getattr(transformers, name, None)
    for auto, code in (getattr(config, "auto_map", None) or {}).items():
        if str(code).endswith(f".{name}") and (trust_remote_code or own is None):
            return getattr(transformers, auto)
    for task in _TASKS:
        own = own or getattr(transformers, f"MODEL_FOR_{task}_MAPPING").get(type(config), None)
    return own or transformers.AutoModel


def _open(source: SourceLike, scheme: str | None, hub: dict[str, Any]) -> tuple[Source, Reader]:
    files = Source(source, **hub)
    if not (scheme or rules_of(files).targets):
        raise CheckpointError(files.name, "is a float checkpoint: give a scheme, such as 'int8'")
    return files, Reader.of_floats(files) if scheme else Reader(files)


def load(source: SourceLike, scheme: str | None, options: dict[str, Any]) -> Any:
    if refused := [name for name in _REFUSED if options.get(name) not in (None, False)]:
        raise ValueError(f"{refused[0]} cannot be used with 8-bit layers")
    if subfolder := options.pop("subfolder", None):  # which then has to be on this machine
        source = Path(source, subfolder)
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if options.get(name) is not None}
    files, reader = _open(source, scheme, hub)
    hub.pop("force_download", None)
    name = os.path.expanduser(files.name)

    trust = options.get("trust_remote_code")
    wants_info = options.pop("output_loading_info", False)
    dtypes: dict[str, Any] = {
        key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options
    }
    if isinstance(config := options.pop("config", None), transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        config, options = transformers.AutoConfig.from_pretrained(
            config or name, return_unused_kwargs=True, **hub, **options
        )
    _drop_quantization(config)
    options |= {"trust_remote_code": trust, "output_loading_info": True, **hub, **dtypes}
    # A kernel from the Hub may replace a whole module's `forward`, and would read float weights.
    options.setdefault("use_kernels", False)
    model, info = _model_class(config, trust).from_pretrained(
        name, config=config, quantization_config=JaxquantConfig(scheme, reader), **options
    )

    if missing := info["missing_keys"]:  # transformers has drawn them at random
        raise CheckpointError(files.name, f"lacks {some_of(missing)}")
    return (model, info) if wants_info else model
