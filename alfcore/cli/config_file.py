"""TOML files of options."""

import codecs
import contextlib
import re
import tomllib
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from alfcore.cli.flags import read_value
from alfcore.nest.structure import MAX_DEPTH, require_depth
from alfcore.options.checking import suggest, takes_path
from alfcore.options.declared import Option
from alfcore.storage.files import read_at_most

_MAX_BYTES = 1_000_000
# tomllib's time grows with the square of a key's parts.
_DEEP_KEY = re.compile(rf"(?<![\w-])([\w-]++\s*+\.\s*+){{{MAX_DEPTH + 1}}}")
# Each may be left open, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:\\.|[^\\])*?(?:"{3,5}|\\?\Z)'
    r"|'''.*?(?:'{3,5}|\Z)"
    r'|"(?:\\.|[^"\\\n])*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)


class ConfigFile:
    config: str | PathLike[str] | None = None
    """A TOML file of options, named like the flags. Flags override it."""


def read_config(path: Path, known: Mapping[str, Option], sections: Sequence[str]) -> dict[str, Any]:
    """The checked options of a file. They may stand at the top, or in one of `sections`."""
    options: dict[str, Any] = {}
    try:
        for key, value in _parse(_text(read_at_most(path, _MAX_BYTES))).items():
            is_section = key in sections and isinstance(value, dict)
            for written, item in value.items() if is_section else [(key, value)]:
                name = written.replace("-", "_")
                if name not in known:
                    choices = [*known, *sections] if isinstance(item, dict) else known
                    raise ValueError(f"There is no option {written!r}. {suggest(name, choices)}")
                if name in options:
                    raise ValueError(f"{name} is given twice.")
                if takes_path(known[name].annotation) and re.search(r"[\0-\x1f]", f"{item}"):
                    raise ValueError(
                        f"{name} is {item!r}, as a backslash in double quotes starts an escape. "
                        "Write the path in single quotes."
                    )
                options[name] = read_value(name, item, known[name].annotation)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return options


def read_toml(path: Path) -> dict[str, Any]:
    """A file's entries, with a dash in their names read as an underscore."""
    try:
        table = _parse(_text(read_at_most(path, _MAX_BYTES)))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return {name.replace("-", "_"): value for name, value in table.items()}


def _parse(text: str) -> dict[str, Any]:
    if not _DEEP_KEY.search(_STRING_OR_COMMENT.sub("_", text)):
        with contextlib.suppress(RecursionError):
            require_depth(table := tomllib.loads(text), "It")
            return table
    raise ValueError(f"It is nested more than {MAX_DEPTH} levels deep.")


def _text(data: bytes) -> str:
    """As editors and shells save it: with a byte-order mark, in UTF-16, or with other line ends."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
