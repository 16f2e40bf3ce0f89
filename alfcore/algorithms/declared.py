"""How an algorithm is constructed: from its declared options, and from its own seed."""

import abc
import inspect
from typing import Any, NoReturn, TypeVar, dataclass_transform

from torch import nn

from alfcore.options import Whole, check_option
from alfcore.seeding import seeded
from alfcore.updates import Scheduled

Built = TypeVar("Built")


class _BuiltFromSeed(abc.ABCMeta):
    """Runs the whole constructor, a subclass's too, on a random stream of its own."""

    def __call__(cls: type[Built], *args: Any, **options: Any) -> Built:
        seed = options.get("seed", getattr(cls, "seed", 0))
        with seeded(check_option("seed", seed, Whole)):
            algorithm: Built = abc.ABCMeta.__call__(cls, *args, **options).eval()
        vars(algorithm)["_is_built"] = True
        return algorithm


@dataclass_transform(eq_default=False)
class Declared(nn.Module, metaclass=_BuiltFromSeed):
    """A module whose annotated attributes are its options, to type checkers too."""

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if taken := [name for name in inspect.get_annotations(cls) if hasattr(nn.Module, name)]:
            raise TypeError(f"Rename the options {taken}: torch.nn.Module has those attributes.")
        # `learning_rate = 0.1` in a subclass changes the default; the option stays scheduled.
        for name, value in list(vars(cls).items()):
            inherited = getattr(super(cls, cls), name, None)
            if isinstance(inherited, Scheduled) and not isinstance(value, Scheduled):
                setattr(cls, name, option := Scheduled(value, inherited.accepts))
                option.__set_name__(cls, name)

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        name = type(self).__name__
        raise TypeError(
            f"This {name} is built already, and cannot be called. Where a callable of the specs is "
            f"needed, pass the class {name} or a functools.partial of it."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # Networks and phases have copied the value, so a new one would be ignored in silence.
        if "_is_built" in vars(self) and name in vars(self)["options"] and name in vars(self):
            raise AttributeError(
                f"{name} is fixed once {type(self).__name__} is built. Pass it to the constructor; "
                "only Scheduled options change later."
            )
        super().__setattr__(name, value)
