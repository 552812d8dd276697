"""MkDocs hooks that make the site from the same Markdown that is read in the repository.

The site has the repository's layout, so every relative link holds in both. The API page is a list of names in the
repository, and on the site each name's docstring follows.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
API_PAGE = "docs/api.md"

_CODE = re.compile(r"^```.*?^```$|`[^`]*`", re.MULTILINE | re.DOTALL)
_LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")
_NAMES_CELL = re.compile(r"^\| `[^|]*", re.MULTILINE)
_NAME = re.compile(r"`([\w.]+)`")
_SECTION_START = re.compile(r"^(?=## )", re.MULTILINE)


class SourcePage(File):
    """A file of the repository that a page links to, such as an example, shown as a page of its own."""

    def is_documentation_page(self) -> bool:
        return True


def _linked_files(page: Path) -> list[Path]:
    """The existing files that a page links to. MkDocs reports the links that lead nowhere."""
    links = _LOCAL_LINK.findall(_CODE.sub("", page.read_text(encoding="utf-8")))
    return [path for link in links if (path := Path(os.path.normpath(page.parent / link))).is_file()]


def _site_file(path: Path, config: MkDocsConfig) -> File:
    name = path.relative_to(ROOT).as_posix()
    if path.suffix in (".md", ".png", ".css"):
        return File(name, str(ROOT), config.site_dir, config.use_directory_urls)
    text = path.read_text(encoding="utf-8")
    return SourcePage.generated(config, name, content=f"# {name}\n\n````{path.suffix[1:]}\n{text}````\n")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Replace MkDocs' own view of docs/ by the repository's pages and the files that they link to."""
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
    linked = [path for page in pages for path in _linked_files(page)]
    paths = {*pages, *linked, Path(__file__).resolve().with_name("style.css")}
    of_theme = [file for file in files if file.src_dir != config.docs_dir]
    return Files([*of_theme, *(_site_file(path, config) for path in sorted(paths))])


def _identifier(name: str) -> str:
    return "tinynet." + re.sub(r"^net\.", "Graph.", name)


def _with_docstrings(section: str) -> str:
    """A section of the API page, followed by the docstring of each name in its table, to which that name links."""
    entries = [section]
    for name in _NAME.findall("".join(_NAMES_CELL.findall(section))):
        entries[0] = entries[0].replace(f"`{name}`", f"[`{name}`][{_identifier(name)}]")
        options = "    options: {members: false}\n" if name == "Graph" else ""  # Each has an entry as net.NAME.
        entries.append(f"::: {_identifier(name)}\n{options}")
    return "\n".join(entries) + "\n"


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Add the docstrings to the API page. Elsewhere, keep text such as [row][column] from being taken for a link."""
    if page.file.src_uri == API_PAGE:
        return "".join(map(_with_docstrings, _SECTION_START.split(markdown)))
    return re.sub(rf"({_CODE.pattern})|\]\[", lambda found: found[1] or r"]\[", markdown, flags=_CODE.flags)
