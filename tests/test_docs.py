"""The code in the manual and the docstrings runs, and the reference is complete.

The build of the site checks the links.
"""

import doctest
import importlib.util
import inspect
import re

import pytest
from helpers import ROOT, run

import vecexec

WRAPPERS = {"index.md", "changelog.md"}  # They bring the README and the changelog to the site.
MANUAL = sorted(page for page in (ROOT / "docs").glob("*.md") if page.name not in WRAPPERS)
PAGES = {page.name: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]}
BLOCK = re.compile(r"(?s)(?:<!-- needs ([\w.]+) -->\n)?```python\n(.*?)```")


def is_installed(module):
    package = module.split(".")[0]
    return importlib.util.find_spec(package) and importlib.util.find_spec(module)


def scripts():
    """A page's blocks build on each other, but each recipe stands alone."""
    for name, page in PAGES.items():
        text = page.read_text(encoding="utf-8")
        for part in text.split("\n## ") if name == "recipes.md" else [text]:
            if blocks := BLOCK.findall(part):
                yield pytest.param(blocks, id=f"{name}: {part.splitlines()[0].strip('# ')}")


@pytest.mark.parametrize("blocks", list(scripts()))
def test_code_blocks_run(blocks, tmp_path, monkeypatch):
    code = [code for needs, code in blocks if not needs or is_installed(needs)]
    if not code:
        pytest.skip(f"it needs {blocks[0][0]}")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    out, _ = run("\n".join([*code, "print('ran')"]), cwd=tmp_path)
    assert out.endswith("ran\n")


def test_the_readme_links_every_page():
    readme = PAGES["README.md"].read_text()
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []


def test_the_source_names_only_pages_that_exist():
    for file in (ROOT / "vecexec").rglob("*.py"):
        for name in re.findall(r"docs/(\w+\.md)", file.read_text(encoding="utf-8")):
            assert name in PAGES, file


def exports():
    for module in (vecexec, vecexec.envs, vecexec.states, vecexec.tasks, vecexec.testing):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def test_the_reference_has_every_export():
    text = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs/api").glob("*.md"))
    documented = re.findall(r"\.\. auto\w+:: ([\w.]+)", text)
    names = [name for name, value in exports() if not inspect.ismodule(value)]
    assert [name for name in names if name not in documented] == []


def public_members():
    for name, value in exports():
        yield name, value
        ours = [cls for cls in getattr(value, "__mro__", ()) if "vecexec" in cls.__module__]
        for cls in ours:
            for attribute, member in vars(cls).items():
                is_code = inspect.isfunction(member) or isinstance(member, property)
                if is_code and not attribute.startswith("_"):
                    yield f"{name}.{attribute}", member


def test_everything_public_has_a_docstring():
    assert [name for name, member in public_members() if not member.__doc__] == []


@pytest.mark.parametrize("name", [name for name, value in exports() if ">>>" in str(value.__doc__)])
def test_the_example_in_a_docstring_gives_what_it_shows(name):
    docstring = dict(exports())[name].__doc__
    example = doctest.DocTestParser().get_doctest(docstring, {"vecexec": vecexec}, name, None, None)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
