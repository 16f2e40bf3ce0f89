"""A page for each package, with the whole docstring of every public name."""

import importlib
import inspect

from mkdocs.structure.files import File

from tests import api


def entry(module, name, value):
    """A directive for mkdocstrings. It lists only the members that the API promises."""
    members = list(api.members(value))
    if "Attributes:" not in (value.__doc__ or ""):
        members += getattr(value, "_fields", ())
    lines = [f"::: {module}.{name}", "    options:"]
    lines += [f"      {key}: {members or 'false'}" for key in ("members", "inherited_members")]
    if bases := api.public_bases(value):
        lines += ["", f"It is a kind of {' and '.join(f'`{base.__name__}`' for base in bases)}."]
    if options := api.options(value):
        lines += ["", "| Option | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `{key}` | `{default}` | {text} |" for key, (default, text) in options.items()]
    return "\n".join(lines)


def on_config(config):
    [section] = [item["Reference"] for item in config.nav if "Reference" in item]
    section += [f"reference/{module}.md" for module in api.public()]


def on_files(files, config):
    seen = set()
    for module, names in api.public().items():
        parts = [f"# {module}", inspect.getdoc(importlib.import_module(module))]
        for name in sorted(names, key=lambda name: api.place(name, names[name])):
            value = names[name]
            if not inspect.ismodule(value) and not (api.is_ours(value) and value in seen):
                parts.append(entry(module, name, value))
                seen |= set(filter(api.is_ours, [value]))
        files.append(File.generated(config, f"reference/{module}.md", content="\n\n".join(parts)))
    return files
