"""Each figure as a PNG file and an SVG file."""

from pathlib import Path

from xpca._lib.errors import make_file_error
from xpca._lib.i18n import Translator
from xpca._lib.paths import PathLike, atomic_write, check_output_path, expand_path
from xpca._report.formats import GENERATOR, has_marker
from xpca._report.results import Results

# How Matplotlib stores the metadata that `render_figure` passes to it.
MARKERS = {
    "png": f"tEXtSoftware\0{GENERATOR}".encode(),
    "svg": f"<dc:title>{GENERATOR}</dc:title>".encode(),
}


def write_figures(directory: PathLike, results: Results, translate: Translator) -> list[Path]:
    """Write every figure, after checking that none would replace a foreign file."""
    from xpca._report.figures import list_figures, render_figure

    target = check_figure_directory(directory)
    specs = list_figures(results, translate)
    paths = [target / f"{spec.name}.{suffix}" for spec in specs for suffix in MARKERS]
    for path in paths:
        check_output_path(path, results.paths, _is_own_output)
    try:
        target.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise make_file_error("create", directory, error) from None
    for spec in specs:
        for suffix, content in render_figure(spec, translate, list(MARKERS)).items():
            with atomic_write(target / f"{spec.name}.{suffix}") as file:
                file.write(content)
    return paths


def check_figure_directory(directory: PathLike) -> Path:
    target = expand_path(directory)
    if target.exists() and not target.is_dir():
        raise ValueError(f"Figures are written to a directory, but {directory} is a file.")
    return target


def _is_own_output(path: Path) -> bool:
    return has_marker(path, MARKERS[path.suffix.removeprefix(".")])
