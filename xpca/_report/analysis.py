"""`analyze`, the textbook workflow in one call, and its result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from xpca._analysis import RotationMethod
from xpca._analysis.adequacy import Adequacy
from xpca._analysis.bootstrap import Bootstrap
from xpca._analysis.cluster import Clusters
from xpca._analysis.common.options import Seed
from xpca._analysis.pcr import Regression
from xpca._analysis.rotate import Rotation
from xpca._analysis.screen_variables import Screening
from xpca._core.columns import ColumnKeys
from xpca._core.components.count import NComponents
from xpca._core.composite import Convention
from xpca._fit.options import DataLike, FitOptions, make_config
from xpca._lib.i18n import Language, Translator
from xpca._lib.paths import PathLike, atomic_write
from xpca._lib.tables import DataFrameLibrary
from xpca._lib.validation import validate_choice
from xpca._model.model import Model
from xpca._report.diagnostics import find_cautions
from xpca._report.formats import images, json
from xpca._report.formats.registry import check_report_path
from xpca._report.formats.text import render_text
from xpca._report.options import (
    AnalysisOptions,
    parse_plot_components,
    parse_reversals,
    parse_screening_threshold,
    validate_options,
)
from xpca._report.results import Results, compute_results
from xpca._report.sections import build_sections


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Analysis:
    """The result of `analyze`, in NumPy. Printing it gives the report's tables.

    Attributes
    ----------
    model : Model
        The fitted model, with any reversed components.
    labels : list of str
        The name of each row. Several key columns are joined by spaces.
    features : list of str
        The variables that were analyzed.
    flipped : list of str
        The inverse indicators among them.
    scores : ndarray of shape (n_samples, n_components)
        The unrotated scores that the composite uses, with variance 1 under a standardized
        convention.
    composite : ndarray of shape (n_samples,)
        The unrotated composite scores.
    ranking : ndarray of shape (n_samples,)
        Their ranks from 1, within each value of `rank_by` if given. A row with no score has 0.
    correlation : ndarray of shape (n_features, n_features) or None
        The correlation matrix of the flipped variables. None for more than 1,000 variables.
    adequacy : Adequacy or None
        The KMO measure and Bartlett's test. None if they are undefined.
    screening : Screening or None
    rotation : Rotation or None
    bootstrap : Bootstrap or None
    clusters : Clusters or None
    regression : Regression or None
        The results of the optional steps.
    lang : {"en", "zh"}
        The language of the report.
    """

    model: Model
    labels: list[str]
    features: list[str]
    flipped: list[str]
    scores: np.ndarray
    composite: np.ndarray
    ranking: np.ndarray
    correlation: np.ndarray | None
    adequacy: Adequacy | None
    screening: Screening | None
    rotation: Rotation | None
    bootstrap: Bootstrap | None
    clusters: Clusters | None
    regression: Regression | None
    lang: Language
    _results: Results
    _translate: Translator

    @property
    def notes(self) -> list[str]:
        """What was read, and what was excluded."""
        return self._translate.format_all(self._results.notes)

    @property
    def cautions(self) -> list[str]:
        """What to check before relying on the ranking, and how to correct it."""
        return self._translate.format_all(find_cautions(self._results))

    def table(self, name: str, library: DataFrameLibrary | None = None) -> Any:
        """Return one of the report's tables, with all its rows in the order of the data.

        Parameters
        ----------
        name : str
            The name of a section, such as "total_variance", "loadings" or "ranking".
        library : {"pandas", "polars", "pyarrow"}, optional
            The dataframe library. By default, the first of these that is installed.

        Returns
        -------
        dataframe
            The labels are the index in pandas, and the first columns in other libraries.
        """
        sections = build_sections(self._results, self._translate)
        tables = {section.name: section.table for section in sections if section.table is not None}
        validate_choice("name", name, tables)
        return tables[name].to_dataframe(library)

    def to_dict(self) -> dict[str, Any]:
        """Return every result as lists, strings and numbers, as `xpca analyze --json` prints it.

        Returns
        -------
        dict
            Rows are in the order of the data. A result that is absent or NaN is None.
        """
        return json.build_dict(self._results, self._translate)

    def save(self, path: PathLike) -> None:
        """Write a report, the scores or all results. The write is atomic.

        Parameters
        ----------
        path : path
            The suffix selects the format: .html or .xlsx for a report, .csv for every row's scores
            and rank, or .json for `to_dict`.

        Raises
        ------
        ValueError
            If `path` exists and is not an earlier output of xpca in that format.
        """
        output_format = check_report_path(path, self._results.paths)
        with atomic_write(path) as file:
            output_format.write(file, self._results, self._translate)

    def save_figures(self, directory: PathLike) -> list[Path]:
        """Write each figure as NAME.png, at 300 dpi, and as NAME.svg.

        Parameters
        ----------
        directory : path
            The output directory, which is created if necessary. NAME is that of the function in
            `xpca.plot`, with the prefix ``rotated_`` for a rotation; or ``clusters``.

        Returns
        -------
        list of pathlib.Path
            The files that were written.

        Raises
        ------
        ValueError
            If one of the files exists and is not an earlier output of xpca. Nothing is written.
        """
        return images.write_figures(directory, self._results, self._translate)

    def __repr__(self) -> str:
        return render_text(build_sections(self._results, self._translate), self._translate)


def analyze(
    data: DataLike,
    n_components: NComponents = 0.85,
    *,
    label: str | Iterable[str] | None = None,
    exclude: ColumnKeys | None = None,
    group: str | Sequence[Any] | np.ndarray | None = None,
    rank_by: str | Sequence[Any] | np.ndarray | None = None,
    screen: bool | float = False,
    reverse_components: int | str | Iterable[int | str] = (),
    rotation: RotationMethod | None = None,
    intervals: bool = False,
    clusters: int | None = None,
    target: str | None = None,
    convention: Convention | None = None,
    plot_components: tuple[int, int] = (1, 2),
    plot_labels: bool = True,
    lang: Language = "en",
    seed: Seed = 0,
    **options: Unpack[FitOptions],
) -> Analysis:
    """Describe, test, fit, score and rank one dataset, for a report.

    `columns`, `exclude` and `flip` also accept the report's symbols, such as "X10".

    Parameters
    ----------
    data : path, Sheet, dataframe or array of shape (n_samples, n_features)
        Any input of `fit` except a batch or moments. It is loaded into memory. A dataframe is
        read by the same rules as a file.
    n_components : float, int, "kaiser" or "all", default 0.85
        As in `fit`.
    label : str or list of str, optional
        The columns that name a row. By default, a unique id or a pair such as province and year.
        Every other identifying column is also kept in the outputs.
    exclude : column or list of columns, optional
        Columns that are not variables.
    group : str or array of shape (n_samples,), optional
        A column that is not a variable, or each row's value. Adds group means, and colors and 95%
        ellipses in the plots.
    rank_by : str or array of shape (n_samples,), optional
        A column such as the year, or each row's value. One model is fitted to all rows, and rows
        are ranked within each value. Adds entity-by-period tables of scores and ranks.
    screen : bool or float, default False
        Whether to remove redundant variables first, by `screen_variables`, or its threshold.
    reverse_components : int or list of int, optional
        Components to negate in every table and in the composite, counted from 1. A rotated
        component is named as a string, such as "RC2".
    rotation : {"varimax", "quartimax", "promax", "oblimin"}, optional
        Adds rotated loadings, scores and a second ranking.
    intervals : bool, default False
        Whether to add 95% bootstrap intervals for the unrotated ranks and weights. In a panel,
        whole entities are resampled.
    clusters : int, optional
        Adds this many k-means clusters of the scores.
    target : str, optional
        A column that is not a variable, and is regressed on the kept components.
    convention : str, optional
        The convention of the composite score, as in `Model.composite`. By default "textbook", and
        "standardized" for the rotated ranking.
    plot_components : tuple of two ints, default (1, 2)
        The components on the axes of the score plot, biplot and correlation circle, counted from
        1. They need not be kept.
    plot_labels : bool, default True
        Whether the score plot and the biplot label the rows.
    lang : {"en", "zh"}, default "en"
        The language of the report.
    seed : int, numpy.random.Generator or None, default 0
        The seed of the intervals and clusters.
    **options
        Passed to `fit`.

    Returns
    -------
    Analysis
        The results, with methods that write reports and figures.

    Examples
    --------
    >>> X = np.array([[1, 2], [2, 3], [4, 4], [3, 5], [6, 7], [5, 5]])
    >>> xpca.analyze(X).ranking.tolist()
    [6, 5, 4, 3, 1, 2]
    >>> xpca.analyze(X, rank_by=[2020, 2020, 2020, 2021, 2021, 2021]).ranking.tolist()
    [3, 2, 1, 3, 1, 2]
    """
    config = make_config("analyze", n_components, options)
    translate = Translator(lang)
    analysis_options = AnalysisOptions(
        label=label,
        exclude=exclude,
        group=group,
        rank_by=rank_by,
        screening_threshold=parse_screening_threshold(screen),
        reversals=parse_reversals(reverse_components),
        rotation=rotation,
        intervals=intervals,
        clusters=clusters,
        target=target,
        convention=convention,
        seed=seed,
        plot_indices=parse_plot_components(plot_components),
        plot_labels=plot_labels,
    )
    validate_options(analysis_options)
    results = compute_results(data, config, analysis_options)
    return Analysis(
        model=results.model,
        labels=results.labels,
        features=results.features,
        flipped=results.flipped,
        scores=results.unrotated.scores,
        composite=results.unrotated.composite,
        ranking=results.unrotated.ranking,
        correlation=results.correlation,
        adequacy=results.adequacy,
        screening=results.screening,
        rotation=results.rotation,
        bootstrap=results.bootstrap,
        clusters=results.clusters,
        regression=results.regression,
        lang=lang,
        _results=results,
        _translate=translate,
    )
