"""The built-in algorithms are made of what users get, and what users get explains itself."""

import ast
import collections
import inspect
import pydoc

import pytest

from alfcore import algorithms
from alfcore.algorithms import SAC, Algorithm
from alfcore.algorithms.naming import built_in
from alfcore.options import options_of
from alfcore.options.declared import descriptions_of
from alfcore.specs import BoundedTensorSpec, TensorSpec
from tests import api
from tests.processes import ROOT

PACKAGE = ROOT / "alfcore"
FAMILIES = ["composed", "offline", "planning", "policy_gradient", "q_learning"]
FILES = [file for family in FAMILIES for file in (PACKAGE / "algorithms" / family).glob("[!_]*.py")]
FILES += [PACKAGE / "algorithms" / "multi_agent" / name for name in ("mappo.py", "mixing.py")]
FILES += (ROOT / "examples").glob("*.py")


def private_imports(source):
    """Inside `alfcore.algorithms`, which is still loading, a public name comes from its file."""
    public = api.public()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules = (alias.name for alias in node.names if alias.name.startswith("alfcore"))
            yield from (module for module in modules if module not in public)
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("alfcore")):
            is_sibling = (node.module or "").startswith("alfcore.algorithms.")
            package = "alfcore.algorithms" if is_sibling else node.module
            for name in (alias.name for alias in node.names):
                if name not in public.get(package, ()) and f"{package}.{name}" not in public:
                    yield f"{node.module}.{name}"


@pytest.mark.parametrize("file", sorted(FILES), ids=lambda file: file.name)
def test_an_algorithms_file_imports_public_names_only(file):
    assert list(private_imports(file.read_text())) == []


def test_a_private_import_is_noticed():
    source = """
import alfcore.tracing
from alfcore import nest, tracing
from alfcore.networks import mode
from alfcore.networks.network import device_of
from alfcore.algorithms.base.checks import as_rules
"""
    found = [name.rpartition(".")[2] for name in private_imports(source)]
    assert found == ["tracing", "tracing", "device_of", "as_rules"]


def test_no_algorithm_has_a_private_algorithm_among_its_ancestors():
    ancestors = {base for kind in built_in().values() for base in kind.__mro__}
    names = {base.__name__ for base in ancestors if issubclass(base, Algorithm)}
    assert names <= set(algorithms.__all__)


def test_a_folder_holds_few_files():
    counts = collections.Counter(file.parent for file in PACKAGE.rglob("*.py"))
    assert {folder.name: count for folder, count in counts.items() if count > 14} == {}


def test_every_public_class_function_and_method_has_a_docstring():
    values = {name: value for names in api.public().values() for name, value in names.items()}
    values = {name: value for name, value in values.items() if api.is_ours(value)}
    values |= {f"{n}.{k}": m for n, value in values.items() for k, m in api.members(value).items()}
    assert [name for name, value in values.items() if not inspect.getdoc(value)] == []


@pytest.mark.parametrize("kind", built_in().values())
@pytest.mark.slow
def test_help_shows_every_option_with_its_text(kind):
    parameters = inspect.signature(kind).parameters
    assert list(parameters) == ["observation_spec", "action_spec", *options_of(kind)]
    text = " ".join(kind.__doc__.split())
    for name in options_of(kind):
        assert f"{name}: {descriptions_of(kind)[name]}" in text


def test_help_has_the_defaults_and_leaves_out_the_methods_of_torch():
    text = pydoc.render_doc(SAC, renderer=pydoc.plaintext)
    assert "temperature=0.2, learn_temperature=True" in " ".join(text.replace("|", "").split())
    assert "train_step(" in text
    assert "register_forward_hook(" not in text
    assert "register_forward_hook" in dir(SAC(TensorSpec(1), BoundedTensorSpec(1)))
