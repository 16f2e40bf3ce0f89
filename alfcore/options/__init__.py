"""Options are declared once, as annotated names; checks and command-line help derive from that.

A class declares an option as an annotated attribute with a default and a docstring under it.
A function declares one as a parameter, described under `Args:` in its docstring, and takes on
those of a class with `**options: Annotated[Any, TheClass]`.
"""

from alfcore.options.checking import (
    Count,
    Fraction,
    Named,
    NonNegative,
    Positive,
    Range,
    Rate,
    Whole,
)
from alfcore.options.declared import OptionGroup, options_of

__all__ = [
    "Count",
    "Fraction",
    "Named",
    "NonNegative",
    "OptionGroup",
    "Positive",
    "Range",
    "Rate",
    "Whole",
    "options_of",
]
