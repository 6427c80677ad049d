"""A model's tokenizer, chat template and stop tokens."""

import functools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from jaxquant._basics.extras import require
from jaxquant._cli.tokenizer_files import DESCRIPTION, SETTINGS, read_tokenizer_files
from jaxquant.checkpoint._source import CheckpointError, Source, read_text

# Where a text is cut, its last few tokens may not be those of the whole text.
_UNSETTLED_TOKENS = 256


class Tokenizer:
    def __init__(self, source: Source, vocabulary: int) -> None:
        self._source, self._vocabulary = source, vocabulary
        library = require("tokenizers", "models")
        self._path = source.file(DESCRIPTION)
        description, self._settings, self._special_tokens = read_tokenizer_files(source)
        split = bool(self._settings.get("split_special_tokens"))
        try:
            self._tokenizer = library.Tokenizer.from_str(json.dumps(description))
            # tokenizers 1.0 has this step, and transformers still needs an older version.
            if hasattr(self._tokenizer, "compile"):
                self._tokenizer = self._tokenizer.compile()
                self._encode = functools.partial(
                    self._tokenizer.encode, encode_special_tokens=split
                )
            else:
                self._tokenizer.encode_special_tokens = split
                self._encode = self._tokenizer.encode
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(self._path, f"not a tokenizer ({error})") from error

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._checked(self._encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_start(self, prefixes: Iterable[str], count: int) -> list[int]:
        """The first `count` tokens of a text, from as few of its growing prefixes as will do."""
        ids: list[int] = []
        for text in prefixes:
            shorter, ids = ids, self._encode(text).ids
            if len(shorter) >= count + _UNSETTLED_TOKENS and shorter[:count] == ids[:count]:
                break
        return self._checked(ids[:count])

    def encode_chat(self, message: str) -> list[int]:
        """The user's turn and the start of the answer; or plain text, if there is no template."""
        path, template = self._template()
        if template is None:
            return self.encode(message)
        variables = {
            **self._special_tokens,
            "messages": [{"role": "user", "content": message}],
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        require("jinja2", "models")
        from jaxquant._cli import chat_template

        try:
            text = chat_template.render(template, variables)
        except Exception as error:  # a template can raise anything
            cause = f"the chat template failed ({error}); --raw does without it"
            raise CheckpointError(path, cause) from error
        return self.encode(text, add_special_tokens=False)

    def stop_tokens(self) -> set[int]:
        stops: set[int] = set()
        for name in ("config.json", "generation_config.json"):
            found = self._source.optional_json(name).get("eos_token_id")
            listed = [] if found is None else found if isinstance(found, list) else [found]
            if not all(isinstance(token, int) for token in listed):
                cause = f"eos_token_id is {json.dumps(found)}, but must be one or more integers"
                raise CheckpointError(self._source.file(name), cause)
            stops.update(listed)
        end = self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))
        return stops if end is None else stops | {end}

    def spell(self, token: int) -> str:
        return str(self._tokenizer.decode([token], skip_special_tokens=False))

    def stream(self, prompt: list[int]) -> Callable[[int], str]:
        """Gives the text that each next token adds: none until a character is complete."""
        # The library's own stream raises when a stray byte follows a whole character.
        decode = functools.partial(self._tokenizer.decode, skip_special_tokens=True)
        context = prompt  # whether a token starts with a space depends on what went before
        pending: list[int] = []

        def step(token: int) -> str:
            nonlocal context, pending
            pending.append(token)
            before, after = decode(context), decode(context + pending)
            if after == before or after.endswith("\N{REPLACEMENT CHARACTER}"):
                return ""
            text: str = after[len(before) :] if after.startswith(before) else decode(pending)
            context, pending = pending, []
            return text

        return step

    def _checked(self, ids: list[int]) -> list[int]:
        if ids and max(ids) >= self._vocabulary:
            cause = f"gives token {max(ids)}, but the model's vocab_size is {self._vocabulary}"
            raise CheckpointError(self._path, cause)
        return ids

    def _template(self) -> tuple[Path | None, Any]:
        if path := self._source.find("chat_template.jinja"):
            return path, read_text(path)
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            named = (each for each in template if isinstance(each, dict))
            template = next((t.get("template") for t in named if t.get("name") == "default"), None)
            if template is None:
                cause = 'no chat template is named "default"; --raw does without one'
                raise CheckpointError(self._source.file(SETTINGS), cause)
        return self._source.find(SETTINGS), template
