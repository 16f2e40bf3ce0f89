"""Assertions over nests. A failure names the leaf."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.specs import distributions_to_params, validate
from alfcore.specs.tensor_spec import Dims


def assert_nest_close(
    actual: Nest, expected: Nest, tolerance: float = 1e-5, *, name: str = ""
) -> None:
    """Assert that two nests of tensors, arrays, numbers or distributions are close.

    Structure, shapes and dtypes must be equal. `tolerance` is both absolute and relative, and 0
    asks for equality. The `AssertionError` gives the path of the leaf, after `name`.
    """
    if problem := difference(actual, expected, tolerance, name):
        raise AssertionError(problem)


def assert_matches_spec(
    value: Nest, spec: Nest, batch_size: Dims = None, *, name: str = "value"
) -> None:
    """Assert that a nest has the structure, shapes and dtypes of `spec`, and obeys its bounds.

    `batch_size` gives the batch dimensions; by default any will do, if all leaves share them. The
    `AssertionError` gives the path of the leaf, after `name`.
    """
    with failing(""):
        validate(value, spec, batch_size, name=name)


def difference(actual: Nest, expected: Nest, tolerance: float, name: str = "") -> str | None:
    """Where two nests first differ, if they do."""
    actual, expected = nest.array_to_tensor(distributions_to_params((actual, expected)))
    try:
        nest.assert_same_structure(expected, actual)
    except ValueError as error:
        return str(error)
    for (path, one), other in zip(
        nest.flatten_with_path(actual), nest.flatten(expected), strict=True
    ):
        try:
            if isinstance(one, torch.Tensor | float) or one != other:
                torch.testing.assert_close(one, other, atol=tolerance, rtol=tolerance)
        except (AssertionError, TypeError) as error:
            return f"{join_path(name, path) or 'The value'} differs. {' '.join(str(error).split())}"
    return None


def require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def require_same(actual: Nest, expected: Nest, message: str, tolerance: float = 0.0) -> None:
    problem = difference(actual, expected, tolerance)
    require(not problem, f"{message} {problem}")


@contextmanager
def failing(message: str) -> Iterator[None]:
    """Turn the errors with which alfcore refuses something into a failed assertion."""
    try:
        yield
    except (ValueError, TypeError, FloatingPointError, Warning) as error:
        raise AssertionError(f"{message} {error}".strip()) from error
