"""Checked access to the fields of `config.json`."""

import json
import math
from pathlib import Path
from typing import Any

from jaxquant.checkpoint._source import CheckpointError


class Fields:
    """An object in `config.json`. A field that is null counts as absent."""

    def __init__(self, path: Path, fields: dict[str, Any]) -> None:
        self.path = path
        self.given = {key: value for key, value in fields.items() if value is not None}

    def refuse(self, key: str, value: Any, wanted: str) -> CheckpointError:
        found = "is missing" if value is None else f"is {json.dumps(value)}"
        return CheckpointError(self.path, f"{key} {found}, but must be {wanted}")

    def choice(self, key: str, allowed: tuple[Any, ...], default: Any) -> Any:
        if (value := self.given.get(key, default)) not in allowed:
            raise self.refuse(key, value, " or ".join(map(json.dumps, allowed)))
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, (True, False), default))

    def number(self, key: str, default: Any = None, *, whole: bool = True) -> Any:
        value = self.given.get(key, default)
        if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < math.inf:
            raise self.refuse(key, value, f"a positive {'integer' if whole else 'number'}")
        return value

    def number_unless_zero(self, key: str, default: float) -> Any:
        return self.number(key, whole=False) if self.given.get(key) else default
