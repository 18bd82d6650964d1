"""The manual's links lead somewhere, and its reference has every public name as it is."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import devbuf
from support import ROOT

PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").rglob("*.md"))]
PACKAGE = Path(devbuf.__file__).parent
MODULES = sorted(
    ".".join(["devbuf", *parts]).removesuffix(".__init__")
    for parts in (it.relative_to(PACKAGE).with_suffix("").parts for it in PACKAGE.rglob("*.py"))
    if all(part == "__init__" or not part.startswith("_") for part in parts)
)


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def links_in(page):
    """The file and the anchor of each link within the project."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "code", prose_of(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def sections_of(page):
    """Each heading, with the text up to the next."""
    parts = re.split(r"^#+ (.*)$", prose_of(page), flags=re.MULTILINE)
    return list(zip(parts[1::2], parts[2::2]))


def anchors_in(page):
    return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it, _ in sections_of(page)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links_in(page)
        if not path.exists() or (anchor and anchor not in anchors_in(path))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {path for path, _ in links_in(readme)} == {readme}


def own_members(cls):
    """Leaves out what another library's base class defines, and so documents."""
    foreign = [it for it in cls.__mro__ if not it.__module__.startswith("devbuf")]
    names = [it for it in dir(cls) if not it.startswith("_")]
    return [name for name in names if not any(hasattr(it, name) for it in foreign)]


def call_of(name, function):
    """As the reference writes it: without `self` or types, and with a large default as a shift."""
    parameters = inspect.signature(function).parameters.values()
    plain = [it.replace(annotation=it.empty) for it in parameters if it.name != "self"]
    return f"`{name}{inspect.Signature(plain)}`".replace("'", '"').replace(str(1 << 30), "1 << 30")


@pytest.mark.parametrize("module_name", MODULES)
def test_every_public_name_has_a_heading_and_its_signature(module_name):
    if "torch" in module_name or "transformers" in module_name:
        pytest.importorskip("torch")
    if "transformers" in module_name:
        pytest.importorskip("transformers", minversion="5")
    module = importlib.import_module(module_name)
    prefix = "" if module is devbuf else f"{module_name.rpartition('.')[2]}."
    sections = {
        name: " ".join(text.split())
        for heading, text in sections_of(ROOT / "docs/reference/api.md")
        for name in re.findall(r"`([\w.]+)`", heading)
    }
    assert module.__all__
    for name in module.__all__:
        it = getattr(module, name)
        assert prefix + name in sections
        if callable(it) and name not in {"Event", "CudaError", "OutOfMemoryError"}:  # never called
            assert call_of(name, it) in sections[prefix + name]
        for member in own_members(it) if isinstance(it, type) else []:
            if callable(method := getattr(it, member)):
                assert call_of(member, method) in sections.get(f"{name}.{member}", ""), name
            else:
                assert f"`{member}`" in sections[prefix + name], name
