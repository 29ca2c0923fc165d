"""Sphinx configuration. Build with: python -m sphinx --fail-on-warning docs build/manual

The pages are GitHub-flavored Markdown. The hooks below add what only the site can display.
"""

import re
import textwrap
from pathlib import Path

import xpca

project = "xpca"
release = xpca.__version__

extensions = [
    "matplotlib.sphinxext.plot_directive",
    "myst_parser",
    "numpydoc",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx_copybutton",
]
templates_path = ["_templates"]
myst_heading_anchors = 4  # as on GitHub; a link to a missing heading is a warning

smartquotes = False  # docstrings quote Python strings, such as "auto"
default_role = "py:obj"  # `name` in a docstring is a link if the name is public
autodoc_typehints = "none"  # the docstrings give the types and shapes
autodoc_member_order = "bysource"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"

plot_working_directory = str(Path(__file__).parents[1])
plot_formats = [("png", 110)]
plot_include_source = True
plot_html_show_formats = False
plot_html_show_source_link = False

html_theme = "pydata_sphinx_theme"
html_title = f"xpca {release}"
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_copy_source = False
html_show_copyright = False
html_sidebars = {"index": [], "gallery": []}
html_theme_options = {
    "header_links_before_dropdown": 6,
    "navbar_align": "left",
    "show_toc_level": 2,
}
copybutton_exclude = ".gp, .go"  # prompts and output


def link_api_names(app, docname, source):
    """Point a link such as [`fit`](api.md) at the reference entry of ``xpca.fit``."""
    source[0] = re.sub(r"(\[`(?:xpca\.)?([\w.]+)`\])\(api\.md\)", r"\1(#xpca.\2)", source[0])


def link_included_page(app, docname, source):
    """Point links to CONTRIBUTING.md at the page that includes it."""
    source[0] = source[0].replace("](../CONTRIBUTING.md", "](contributing.md")


def format_plot_directive(match):
    code = textwrap.indent(match["code"], "   ")
    # Each eval-rst block restarts the figure counter, so it needs its own file name.
    options = f"   :context: close-figs\n   :filename-prefix: gallery-{match.start()}\n"
    return f"```{{eval-rst}}\n.. plot::\n{options}\n{code}```"


def render_gallery(app, docname, source):
    """Run the gallery's Python blocks, and show each figure below its code."""
    if docname == "gallery":
        pattern = re.compile(r"```python\n(?P<code>.*?)```", re.DOTALL)
        source[0] = pattern.sub(format_plot_directive, source[0])


def hide_private_constructor(app, object_type, name, value, options, signature, return_type):
    """Omit the signature of a result class, which documents no constructor parameters."""
    if object_type == "class" and "Parameters\n" not in value.__doc__:
        return "", None
    return None


def setup(app):
    app.connect("autodoc-process-signature", hide_private_constructor)
    app.connect("source-read", link_api_names)
    app.connect("source-read", link_included_page)
    app.connect("source-read", render_gallery)
