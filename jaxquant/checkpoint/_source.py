"""The files of a model, in a folder or on the Hugging Face Hub."""

import codecs
import glob
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from jaxquant._basics.extras import require

SourceLike: TypeAlias = str | os.PathLike[str]

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
MODELOPT_CONFIG = "hf_quant_config.json"
TEXT_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
_FIRST_PREFIX_BYTES = 2**14
_MAX_DEPTH = 100  # of JSON. What Python can just read, it may fail to copy or to print.
_MODEL_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class CheckpointError(ValueError):
    """A file that cannot be used. The message is one line, with the file and the cause."""

    def __str__(self) -> str:
        return ": ".join(" ".join(str(part).splitlines()) for part in self.args)


class UnreachableError(CheckpointError):
    """The Hub does not answer, and the file is not in its local cache."""


def _decode(path: Path, data: bytes, *, whole: bool) -> str:
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=whole)
    except UnicodeDecodeError as error:
        raise CheckpointError(path, f"not UTF-8 text, at byte {error.start}") from error
    return text.replace("\r\n", "\n")


def read_text(path: Path) -> str:
    """The text of a UTF-8 or UTF-16 file, without a byte-order mark and with plain newlines."""
    try:
        return _decode(path, path.read_bytes(), whole=True)
    except OSError as error:
        raise CheckpointError(path, error.strerror) from error


def read_prefixes(path: Path) -> Iterator[str]:
    """Starts of what `read_text` gives, each twice as long as the last, and then all of it."""
    try:
        with path.open("rb") as file:
            data = file.read(_FIRST_PREFIX_BYTES)
            while more := file.read(len(data)):
                yield _decode(path, data, whole=False)
                data += more
    except OSError as error:
        raise CheckpointError(path, error.strerror) from error
    yield _decode(path, data, whole=True)


def _depth(document: Any) -> int:
    depth, level = 0, [document]
    while level := [value for value in level if isinstance(value, dict | list)]:
        depth += 1
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return depth


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(path, f"not valid JSON ({error})") from error
    if not isinstance(document, dict):
        raise CheckpointError(path, f"holds a {type(document).__name__}, not a JSON object")
    if _depth(document) > _MAX_DEPTH:
        raise CheckpointError(path, f"is nested more than {_MAX_DEPTH} deep")
    return document


class Source:
    """From the Hub, only small files come at first, so that a bad config costs no weights.

    `hub_options` go to `snapshot_download`: `token`, `cache_dir` and the like.
    """

    def __init__(self, source: SourceLike, revision: str | None = None, **hub_options: Any) -> None:
        if not isinstance(revision, str | None):
            raise TypeError(f"revision must be a string or None, got {revision!r}")
        self.name = os.fspath(source)
        self.folder = Path(os.path.expanduser(self.name))
        self._on_hub = not (self.name and os.path.isdir(self.folder))
        self._hub_options = hub_options
        self._maybe_uncached: set[str] = set()
        if self._on_hub:
            if os.path.isfile(self.folder):
                raise CheckpointError(self.name, f"is a file: name the folder that holds {CONFIG}")
            if not (isinstance(source, str) and _MODEL_NAME.fullmatch(source)):
                raise CheckpointError(self.name or "''", "no such folder")
            self.folder = self._download_small_files(revision)
        elif revision not in (None, "main"):
            cause = f"is a folder, but revision {revision!r} is for a model on the Hub"
            raise CheckpointError(self.name, cause)
        self.config_path = self.file(CONFIG)
        self.config = read_json(self.config_path)

    def fetch(self, names: Sequence[str]) -> None:
        """Downloads those of these files that exist, from the same commit as the config."""
        if self._on_hub and not all(map(self.find, names)):
            self._download(self.folder.name, allow_patterns=_patterns(names))

    def fetch_all_but(self, patterns: Sequence[str]) -> None:
        if self._on_hub:
            self._download(self.folder.name, ignore_patterns=list(patterns))

    def find(self, name: str) -> Path | None:
        path = self.folder / name
        if os.path.exists(path) and not os.path.isfile(path):  # reading a pipe might never end
            raise CheckpointError(path, "is not a regular file")
        if name in self._maybe_uncached:
            self._maybe_uncached.remove(name)
            if not self._cached(self.folder.name, name):
                cause = "is not in the local cache and cannot be fetched, so it is not used"
                warnings.warn(f"{self.name}: {name} {cause}", stacklevel=2)
        return path if os.path.lexists(path) else None

    def file(self, name: str) -> Path:
        if path := self.find(name):
            return path
        raise CheckpointError(os.path.join(self.name, name), "the file is missing")

    def optional_json(self, name: str) -> dict[str, Any]:
        path = self.find(name)
        return read_json(path) if path else {}

    def _download_small_files(self, revision: str | None) -> Path:
        patterns = _patterns([INDEX, MODELOPT_CONFIG, *TEXT_FILES])
        try:
            return self._download(revision, allow_patterns=patterns, tqdm_class=_quiet_bar())
        except UnreachableError:
            # transformers caches only the files that it has read, and we may need no others.
            if folder := self._cached(revision, CONFIG):
                self._maybe_uncached = set(TEXT_FILES)
                return folder
            raise

    def _cached(self, revision: str | None, name: str) -> Path | None:
        """The snapshot's folder, unless the repository has this file and the cache lacks it."""
        try:
            return self._download(revision, allow_patterns=_patterns([name]), local_files_only=True)
        except UnreachableError:
            return None

    def _download(self, revision: str | None, **options: Any) -> Path:
        hub = require("huggingface_hub", "models")
        errors = require("huggingface_hub.errors", "models")
        try:
            options = self._hub_options | options
            return Path(hub.snapshot_download(self.name, revision=revision, **options))
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(self.name, f"has no revision {revision!r}") from error
        except errors.GatedRepoError as error:
            cause = "the model is gated: accept its licence on the Hub, and run hf auth login"
            raise CheckpointError(self.name, cause) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            cause = "no such folder, and no such public model on the Hugging Face Hub"
            raise CheckpointError(self.name, cause) from error
        except Exception as error:  # the HTTP client's errors differ between the Hub's versions
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            cause = f"is not a folder, and cannot be fetched from the Hugging Face Hub ({reason})"
            raise UnreachableError(self.name, cause) from error


def _patterns(names: Sequence[str]) -> list[str]:
    """With the config, which is always there: the Hub's client complains if nothing matches."""
    return [glob.escape(name) for name in (CONFIG, *names)]


def _quiet_bar() -> type:
    class QuietBar(require("tqdm", "models").tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})

    return QuietBar
