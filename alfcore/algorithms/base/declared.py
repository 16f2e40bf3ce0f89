"""How an algorithm is constructed and described: from its declared options and its own seed."""

import abc
import contextlib
import inspect
import textwrap
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypeVar

from torch import nn
from typing_extensions import dataclass_transform

from alfcore.options import Whole, options_of
from alfcore.options.checking import check_option, suggest
from alfcore.options.declared import Omitted, descriptions_of, is_method, shared_options
from alfcore.seeding import seeded
from alfcore.specs.agents import kinds_in
from alfcore.updates import Scheduled

Built = TypeVar("Built")

_SPECS = {
    "observation_spec": "The specs of the observation, as `env.observation_spec()` gives them.",
    "action_spec": "The specs of the action, as `env.action_spec()` gives them.",
}


class _DeclaredType(abc.ABCMeta):
    # This class has no docstring of its own, as `__doc__` below is that of the algorithms.

    def __call__(cls: type[Built], *args: Any, **options: Any) -> Built:
        """Run the whole constructor, a subclass's too, on a random stream of its own."""
        if any(hasattr(type(argument), "step") for argument in args[:2]):
            _refuse_environment(cls)
        spec = args[0] if args else options.get("observation_spec")
        if kinds_in(spec) and not cls.takes_agents:  # type: ignore[attr-defined]
            return cls._for_agents(cls, *args, **options)  # type: ignore[attr-defined, no-any-return]
        for name in options.keys() & {"frozen", "self_play", "team_reward", "groups"}:
            if name not in cls.__signature__.parameters:  # type: ignore[attr-defined]
                raise TypeError(f"{name} is for several agents, but these specs are of one.")
        seed = options.get("seed", getattr(cls, "seed", 0))
        with seeded(check_option("seed", seed, Whole)):
            algorithm: Built = abc.ABCMeta.__call__(cls, *args, **options).eval()
        vars(algorithm)["_is_built"] = True
        return algorithm

    @property
    def __signature__(cls) -> inspect.Signature:
        """The constructor's own arguments, with every option in place of `**options`."""
        _, *own = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
        named = {p.name: p for p in own if p.kind is not inspect.Parameter.VAR_KEYWORD}
        if len(named) < len(own):
            for name, option in options_of(cls).items():
                keyword = inspect.Parameter.KEYWORD_ONLY
                named.setdefault(name, inspect.Parameter(name, keyword, default=option.default))
        return inspect.Signature(list(named.values()))

    @property
    def __doc__(cls) -> str | None:
        """The docstring with an entry for each option. It reads source files, so it is lazy."""
        if not (own := vars(cls)["__doc__"]) or "Args:" in own:
            return own  # type: ignore[no-any-return]
        texts = _SPECS | descriptions_of(cls)
        entries = (f"{name}: {texts.get(name, '')}" for name in cls.__signature__.parameters)
        indents = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
        arguments = "\n".join(textwrap.fill(entry, 92, **indents) for entry in entries)  # type: ignore[arg-type]
        summary, heading, example = inspect.cleandoc(own).partition("\n\nExamples:")
        return f"{summary}\n\nArgs:\n{arguments}{heading}{example}"

    @__doc__.setter
    def __doc__(cls, text: str | None) -> None:
        type.__dict__["__doc__"].__set__(cls, text)

    def __dir__(cls) -> list[str]:
        """Without the members of torch's `Module`, which would bury an algorithm's in `help`."""
        names = super().__dir__()
        return [name for name in names if name not in vars(nn.Module) or name in vars(cls)]


def _refuse_environment(kind: type) -> None:
    """Other libraries take the environment where we take its specs, and so may a subclass."""
    if next(iter(inspect.signature(kind).parameters), None) == "observation_spec":
        raise TypeError(
            f"{kind.__name__} takes the specs of an environment, and not the environment. Write "
            f"{kind.__name__}(env.observation_spec(), env.action_spec()), with env from make_env."
        )


@dataclass_transform(eq_default=False)
class Declared(nn.Module, metaclass=_DeclaredType):
    """A module whose annotated attributes are its options, to type checkers too."""

    takes_agents: ClassVar[bool] = False
    """Whether its own steps handle several agents. If not, it becomes a `MultiAgent`'s learner."""
    _for_agents: ClassVar[Callable[..., Any]]
    """Builds that `MultiAgent`, whose module sets this, as it stands above this one."""

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if taken := [name for name in inspect.get_annotations(cls) if hasattr(nn.Module, name)]:
            raise TypeError(f"Rename the options {taken}: torch.nn.Module has those attributes.")
        omitted = vars(cls).get("omitted_options", Omitted())
        for name in sorted(set(omitted) - shared_options(cls)):
            raise TypeError(
                f"{cls.__name__}.omitted_options names {name!r}, which is none of the options "
                f"that it inherits. {suggest(name, options_of(cls))}"
            )
        if not isinstance(omitted, Omitted):
            cls.omitted_options = Omitted(omitted)  # type: ignore[attr-defined]
        # `learning_rate = 0.1` in a subclass changes the default; the option stays scheduled.
        for name, value in list(vars(cls).items()):
            inherited = getattr(super(cls, cls), name, None)
            if isinstance(inherited, Scheduled) and not isinstance(value, Scheduled):
                setattr(cls, name, option := Scheduled(value, inherited.accepts))
                option.__set_name__(cls, name)

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        name = type(self).__name__
        raise TypeError(
            f"This {name} is built already, and cannot be called. Where a callable of the specs is "
            f"needed, pass the class {name} or a functools.partial of it."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        is_option = name in vars(self).get("options", ())
        # Networks and phases have copied the value, so a new one would be ignored in silence.
        if is_option and "_is_built" in vars(self) and name in vars(self):
            raise AttributeError(
                f"{name} is fixed once {type(self).__name__} is built. Pass it to the constructor; "
                "only Scheduled options change later."
            )
        if "_is_built" in vars(self) and self._is_omitted_schedule(name):
            message = f"{type(self).__name__} has no {name} of its own, so this changes nothing."
            parts = [path for path, part in self.named_modules() if hasattr(part, f"{name}_dial")]
            remedy = f" Assign that of {' or '.join(parts)}." if parts else ""
            warnings.warn(message + remedy, stacklevel=2)
            return
        super().__setattr__(name, value)
        # A submodule may share an option's name, as `self.backbone = ...` in `build` does. The
        # class's default would hide it, as torch keeps submodules out of the instance's attributes.
        if isinstance(value, nn.Module) and hasattr(type(self), name) and name in self._modules:
            vars(self)[name] = value

    def _is_omitted_schedule(self, name: str) -> bool:
        is_scheduled = isinstance(getattr(type(self), name, None), Scheduled)
        return is_scheduled and f"{name}_dial" not in self._modules

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(nn.Module)})  # type: ignore[no-untyped-call]


def group_option(algorithm: Declared, group: type, name: str) -> Any:
    """The value of one of a group's options: given, fixed in the class, or assigned in `build`.

    It is None if the algorithm lacks the group, or uses the name for something of its own.
    """
    if not isinstance(algorithm, group):
        return None
    kind, annotation = type(algorithm), options_of(group)[name].annotation
    own = vars(algorithm)
    if name in own and own[name] is not own["options"].get(name):
        with contextlib.suppress(ValueError):
            if not isinstance(own[name], nn.Module):  # a submodule only shares the name
                return check_option(name, own[name], annotation)
    if (option := options_of(kind).get(name)) is None:
        fixed = getattr(kind, name)
        return None if is_method(fixed, name) else check_option(name, fixed, annotation)
    value = own["options"][name]
    if option.annotation == annotation:
        return value
    # A subclass may narrow the annotation, and its value then still fits the group's.
    with contextlib.suppress(ValueError):
        if check_option(name, value, annotation) is value and not isinstance(value, nn.Module):
            return value
    return None
