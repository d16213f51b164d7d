"""The code in the README and the manual runs, and their links and names are true."""

import importlib.util
import re

import pytest
from helpers import ROOT, run

import vecexec

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
BLOCK = re.compile(r"(?s)(?:<!-- needs ([\w.]+) -->\n)?```python\n(.*?)```")


@pytest.mark.parametrize(
    "name", [name for name, page in PAGES.items() if BLOCK.search(page.read_text())]
)
def test_code_blocks_run(name, tmp_path, monkeypatch):
    blocks = BLOCK.findall(PAGES[name].read_text())
    code = [code for needs, code in blocks if not needs or importlib.util.find_spec(needs)]
    if not code:
        pytest.skip(f"it needs {blocks[0][0]}")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    out, _ = run("\n".join([*code, "print('ran')"]), cwd=tmp_path)
    assert out.endswith("ran\n")


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", PAGES[name].read_text()):
        file = PAGES[name].parent / target
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text())
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_lists_every_export():
    words = set(re.findall(r"\w+", PAGES["api.md"].read_text()))
    assert [name for name in vecexec.__all__ if getattr(vecexec, name) and name not in words] == []
