"""Settings for Sphinx, which builds the manual with `sphinx-build -W docs site`."""

import importlib
import re
from unittest.mock import patch

from sphinx.ext.autodoc.mock import mock

project = html_title = "vecexec"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
smartquotes_action = "D"  # Keep quotes straight, since readers copy values such as "auto".
myst_heading_anchors = 4  # A link such as `workers.md#globals` names a heading.

default_role = "literal"  # In a docstring, single backticks mark code.
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True
napoleon_attr_annotations = False
napoleon_custom_sections = ["Returns"]  # Or the text before a colon would be read as a type.
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True

# The build needs no other extra. Our own modules in this list use one while they are imported.
autodoc_mock_imports = [
    *("ale_py", "gymnax", "jax", "metaworld", "mujoco", "stable_baselines3", "xminigrid"),
    *("vecexec._util.libmujoco", "vecexec.adapters.metaworld.fast", "vecexec.envs.physics"),
]
# This adapter also asks which version of Meta-World is installed.
with mock(autodoc_mock_imports), patch("importlib.metadata.version"):
    importlib.import_module("vecexec.adapters.metaworld")


def adapt_links(app, *args):
    """Turn links that work in a checkout into links that work on the site.

    In a checkout, the README and the changelog are one folder above the other pages. On the site
    they are index.md and changelog.md, in the same folder. Sphinx passes the text of a page, or of
    an included file, as the only entry of the last argument.
    """
    content = args[-1]
    text = content[0].replace("](docs/", "](")
    text = re.sub(r"\]\((\.\./)?README\.md", "](index.md", text)
    content[0] = re.sub(r"\]\((\.\./)?CHANGELOG\.md", "](changelog.md", text)


def setup(app):
    app.connect("source-read", adapt_links)
    app.connect("include-read", adapt_links)
