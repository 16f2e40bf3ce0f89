"""Makes pages of what the docs link to outside their folder: the README, and source files."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[2]
LINK = re.compile(r"(?<=\]\()(?!https?:)[\w./-]+(?=[#)])")
LANGUAGES = {".py": "python", ".toml": "toml"}


def target_of(link, source):
    """The path in the repository of a link on the page that is written in `source`."""
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def page_of(path):
    if path == "README.md":
        return "index.md"
    return path.removeprefix("docs/") if path.startswith("docs/") else f"source/{path}.md"


def source_of(page):
    return "README.md" if page == "index.md" else f"docs/{page}"


def listing(path):
    """A file, or each file of a folder."""
    place = ROOT / path
    parts = [f"# {path}"]
    for file in sorted(place.iterdir()) if place.is_dir() else [place]:
        parts += [f"## {file.name}"] if place.is_dir() else []
        parts.append(f"````{LANGUAGES.get(file.suffix, '')}\n{file.read_text('utf-8')}````")
    return "\n\n".join(parts)


def on_files(files, config):
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    linked = {
        target_of(link, source_of(page.src_uri))
        for page in files.documentation_pages()
        for link in LINK.findall(page.content_string)
    }
    for path in sorted(linked):
        if page_of(path).startswith("source/"):
            shown = {"content": listing(path), "inclusion": InclusionLevel.NOT_IN_NAV}
            files.append(File.generated(config, page_of(path), **shown))
    return files


def on_page_markdown(markdown, page, **_):
    uri = page.file.src_uri

    def in_the_site(link):
        target = page_of(target_of(link[0], source_of(uri)))
        return posixpath.relpath(target, posixpath.dirname(uri) or ".")

    return markdown if uri.startswith("source/") else LINK.sub(in_the_site, markdown)
