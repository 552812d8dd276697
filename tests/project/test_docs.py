"""The README and the pages in docs/: their code runs, their links lead somewhere, and the API page is complete."""

import inspect
import re

import pytest

import tinynet as tn
from tests.conftest import named
from tests.helpers.paths import ROOT
from tests.helpers.support import require, unavailable
from tinynet.inference.interface import Model

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
IMPORTED_SEPARATELY = [
    "sklearn.Classifier",
    "sklearn.Regressor",
    "pictures.plots.loss_curves",
    "pictures.plots.confusion_matrix",
]


def text_of(page):
    return page.read_text(encoding="utf-8")


def python_blocks(page):
    """Each with blank lines ahead of it, so that a traceback has the page's line numbers."""
    text = text_of(page)
    return ["\n" * text.count("\n", 0, m.start(2)) + m[2] for m in FENCE.finditer(text) if m[1] == "python"]


def run_block(block, page, namespace):
    for module in re.findall(r"^(?:import|from) (\w+)", block, re.MULTILINE):
        require(module)
    if re.search(r"[\"']vulkan[\"':]", block):
        named("vulkan")
    if '"avx2"' in block:
        named("avx:avx2")
    try:
        exec(compile(block, page, "exec"), namespace)
    except RuntimeError as error:
        if isinstance(error.__cause__, ImportError):  # a missing extra
            unavailable(str(error))
        raise


@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch, capsys):
    """A block marked as text quotes lines that the page's code prints."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    try:
        for block in python_blocks(page):
            run_block(block, page, namespace)
    finally:
        tn.set_threads(None)
    quoted = {line for m in FENCE.finditer(text_of(page)) if m[1] == "text" for line in m[2].splitlines()}
    assert quoted - set(capsys.readouterr().out.splitlines()) == set()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", text_of(page)))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A, b\n[1](#a-b) [2](page.md) [3](#c) ![4](gone.png) [5](https://example.org) `f[0](x)`")
    assert broken_links(page) == ["#c", "gone.png"]


def public_names(module=tn, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        yield from public_names(value, f"{name}.") if inspect.ismodule(value) else [prefix + name]


def model_members():
    """The methods and properties meant for users: not those of every layer, nor those that serve the lower packages."""
    members = {name for name, value in vars(tn.Graph).items() if inspect.isfunction(value) or type(value) is property}
    names = members - {*vars(tn.Layer), *vars(Model)} | {"predict", "classes"}
    return [f"net.{name}" for name in names if not name.startswith("_")]


def test_the_api_page_has_each_public_name_once_and_no_others():
    """The site has the docstring of each name in these cells."""
    cells = re.findall(r"^\| (`[^|]*)", text_of(ROOT / "docs/api.md"), re.MULTILINE)
    expected = [*public_names(), *model_members(), *IMPORTED_SEPARATELY]
    assert sorted(re.findall(r"`([^`]+)`", " ".join(cells))) == sorted(expected)
