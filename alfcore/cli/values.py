"""Arguments for other people's code, as text: those of an environment or a wrapper."""

import ast
import contextlib
import inspect
import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from alfcore.environments.naming import import_object

WORDS = {"none": None, "true": True, "false": False}


def read_pairs(words: list[str]) -> dict[str, Any]:
    """`g=9.8 size=[4,4] mode=human`: each value is JSON or a Python literal, or else text."""
    pairs = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise ValueError(f"Expected KEY=VALUE, but got {word!r}.")
        pairs[key] = _value(text)
    return pairs


def read_list(given: Any) -> list[Any]:
    """The values of `a,b,c` or of `[1, 2]`, as `read_pairs` has given that."""
    if isinstance(given, str):
        return list(map(_value, given.split(",")))
    return list(given) if isinstance(given, list | tuple) else [given]


def read_wrapper(given: Any) -> Any:
    """`module:Wrapper`, `module:Wrapper(size=4)`, or a table of `name` and the arguments."""
    if isinstance(given, Mapping):
        arguments = dict(given)
        name = str(arguments.pop("name", ""))
    elif isinstance(given, str):
        name, bracket, rest = given.partition("(")
        arguments = _keywords(f"call({rest}", given) if bracket else {}
    else:
        return given
    wrapper = import_object(name)
    try:
        inspect.signature(wrapper).bind("env", **arguments)
    except TypeError as error:
        raise ValueError(
            f"{name}: {error}. Give a wrapper its arguments as in '{name}(KEY=VALUE, ...)'."
        ) from None
    return partial(wrapper, **arguments) if arguments else name


def _keywords(call: str, written: str) -> dict[str, Any]:
    with contextlib.suppress(SyntaxError):
        match ast.parse(call, mode="eval").body:
            case ast.Call(func=ast.Name(), args=[], keywords=keywords):
                return {str(each.arg): _argument(each.value) for each in keywords}
    raise ValueError(f"Expected 'module:Wrapper(KEY=VALUE, ...)', but got {written!r}.")


def _argument(node: ast.expr) -> Any:
    return node.value if isinstance(node, ast.Constant) else _value(ast.unparse(node))


def _value(text: str) -> Any:
    # As text, "FALSE" would be true. "none" stays text, as it often names a mode.
    if text.lower() in ("true", "false") or text == "None":
        return WORDS[text.lower()]
    with contextlib.suppress(json.JSONDecodeError):
        return json.loads(text)
    if re.match(r"[(\[{]|[-+]?\.\d|[-+]?\d+\.$", text):  # (84,84), ['a'] and .5 are no JSON
        with contextlib.suppress(ValueError, TypeError, SyntaxError):
            return ast.literal_eval(text)
    return text
