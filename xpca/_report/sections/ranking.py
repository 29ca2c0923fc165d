"""Sections on the scores: formulas, weights, rankings, panels, groups, clusters and regression."""

from collections.abc import Iterator, Sequence

import numpy as np

from xpca._analysis.cluster import Clusters
from xpca._analysis.common.panel import Keys, Panel, compute_group_means, count_group_rows
from xpca._analysis.pcr import Regression
from xpca._core.composite import is_standardized
from xpca._lib.tables import DisplayLimits, DisplayTable
from xpca._report.results import Results, Scoring
from xpca._report.sections.base import Context, Section, name_columns
from xpca._report.sections.variables import describe_scaling

MAX_FORMULA_TERMS = 60


def build_formulas(context: Context, scoring: Scoring) -> Section:
    """Write each score in Z, and the composite score both in the scores and in Z."""
    translate, names = context.translate, _get_score_names(context, scoring)
    symbols, composite = context.results.z_symbols, translate("composite")
    lines = describe_scaling(context)
    if not context.has_many_variables:
        lines += [
            f"{name} = {_format_sum(coefficients, symbols)}"
            for name, coefficients in name_columns(names, scoring.coefficients).items()
        ]
    lines.append(f"{composite} = {_format_sum(scoring.component_weights, names)}")
    if not context.has_many_variables:
        lines.append(f"{composite} = {_format_sum(scoring.variable_weights, symbols)}")
    title = translate("Rotated formulas") if scoring.is_rotated else translate("Formulas")
    return Section(name=f"{scoring.prefix}formulas", title=title, lines=lines)


def build_weights(context: Context, scoring: Scoring) -> Section:
    translate, bootstrap = context.translate, context.results.bootstrap
    weights, share = scoring.variable_weights, translate("share")
    columns = {translate("weight"): weights, share: weights / np.abs(weights).sum()}
    lines = [
        translate(
            "The weight is the coefficient of Z in the composite score. Share = weight / sum of "
            "absolute weights."
        )
    ]
    if bootstrap is not None and not scoring.is_rotated:
        columns[translate("low")] = bootstrap.composite_weights.low
        columns[translate("high")] = bootstrap.composite_weights.high
    title = translate("Indicator weights")
    if scoring.is_rotated:
        title = translate("Rotated indicator weights")
    name = f"{scoring.prefix}weights"
    return context.make_variable_section(name, title, columns, lines, percent_columns=[share])


def build_ranking(context: Context, scoring: Scoring) -> Section:
    translate, results = context.translate, context.results
    columns = {translate("rank"): scoring.ranking, translate("composite"): scoring.composite}
    lines = _describe_convention(context, scoring)
    if results.periods is not None:
        lines.append(
            translate(
                "One model is fitted to all rows, and rows are ranked within each value of {!r}.",
                results.periods.title,
            )
        )
    if results.bootstrap is not None and not scoring.is_rotated:
        columns[translate("best rank")] = results.bootstrap.ranks.low
        columns[translate("worst rank")] = results.bootstrap.ranks.high
        lines.append(
            translate(
                "The best and worst ranks are the limits of a {:.0%} interval from {:,} bootstrap "
                "resamples.",
                results.bootstrap.level,
                results.bootstrap.n_resamples,
            )
        )
    if results.clusters is not None and not scoring.is_rotated:
        columns[translate("cluster")] = results.clusters.labels + 1
    if results.rotated is not None:
        lines.append(_recommend_ranking(context, scoring, results.rotated))
    columns |= name_columns(_get_score_names(context, scoring), scoring.scores)

    title = translate("Scores and ranking")
    if scoring.is_rotated:
        title = translate("Rotated scores and ranking")
    order = _sort_rows(results, scoring.ranking)
    table = context.make_row_table(title, columns)._replace(row_order=order, show_tail=True)
    limits = DisplayLimits(max_rows=100) if context.has_many_variables else None
    name = f"{scoring.prefix}ranking"
    return Section(name=name, title=title, lines=lines, table=table, limits=limits)


def build_panel_tables(context: Context, scoring: Scoring, panel: Panel) -> Iterator[Section]:
    """Yield the entity-by-period tables of composite scores and of ranks."""
    translate, periods = context.translate, panel.periods
    scores_title, ranks_title = translate("Scores by period"), translate("Ranks by period")
    if scoring.is_rotated:
        scores_title = translate("Rotated scores by period")
        ranks_title = translate("Rotated ranks by period")
    scores = DisplayTable(
        title=scores_title,
        label_header=panel.entities.title or translate("row"),
        row_labels=panel.entities.names,
        columns=name_columns(periods.names, panel.pivot(scoring.composite, np.nan)),
        row_order=panel.sort_entities(scoring.composite),
        show_tail=True,
        fixed_point=context.is_dimensionless,
        missing_text="",
    )
    line = translate("Composite scores for each {!r}, by descending mean score.", periods.title)
    yield Section(f"{scoring.prefix}panel_scores", scores_title, lines=[line], table=scores)

    pivoted = panel.pivot(scoring.ranking, 0)
    if not pivoted.all():
        pivoted = np.where(pivoted > 0, pivoted, np.nan)
    ranks = scores._replace(
        title=ranks_title,
        columns=name_columns(periods.names, pivoted),
        integer_columns=periods.names,
    )
    line = translate("Ranks within each {!r}, by descending mean score.", periods.title)
    yield Section(f"{scoring.prefix}panel_ranks", ranks_title, lines=[line], table=ranks)


def build_groups(context: Context, groups: Keys) -> Section:
    translate = context.translate
    line = translate("The mean scores for each value of {!r}.", groups.title)
    return _build_means(context, "groups", translate("Group means"), line, groups)


def build_clusters(context: Context, clusters: Clusters) -> Section:
    translate = context.translate
    line = translate("The mean scores of each k-means cluster.")
    keys = get_cluster_keys(clusters, translate("cluster"))
    section = _build_means(context, "clusters", translate("Clusters"), line, keys)
    assert section.table is not None
    return section._replace(table=section.table._replace(row_labels=range(1, len(keys.names) + 1)))


def get_cluster_keys(clusters: Clusters, title: str) -> Keys:
    """Return the clusters as groups that are numbered from 1."""
    names = [str(index + 1) for index in range(len(clusters.sizes))]
    return Keys(title=title, names=names, codes=clusters.labels)


def build_regression(context: Context, regression: Regression) -> Section:
    translate, results = context.translate, context.results
    title = translate("Regression on the components")
    table = DisplayTable(
        title=title,
        label_header=translate("variable"),
        row_labels=results.features,
        columns={
            translate("coefficient"): regression.coef,
            translate("standardized"): regression.standardized_coef,
        },
    )
    intercept, r2 = float(regression.intercept), float(regression.r2)
    terms = _format_sum(np.append(intercept, regression.coef), ["", *results.symbols], ".6g")
    return Section(
        name="regression",
        title=title,
        lines=[f"{regression.target_names[0]} = {terms}", f"R2 = {r2:.4f}"],
        table=table,
        limits=context.short_limits,
        statistics={translate("intercept"): intercept, "R2": r2},
    )


def _get_score_names(context: Context, scoring: Scoring) -> list[str]:
    return context.rotated_names if scoring.is_rotated else context.component_names


def _describe_convention(context: Context, scoring: Scoring) -> list[str]:
    translate = context.translate
    if scoring.convention.endswith("rescaled"):
        weighting = translate(
            "The composite score weights each score by its share of the variance that is kept, so "
            "that the weights sum to 1."
        )
    else:
        weighting = translate(
            "The composite score weights each score by its explained variance ratio (contribution "
            "rate)."
        )
    if is_standardized(scoring.convention):
        return [weighting, translate("The scores are standardized to variance 1.")]
    return [weighting, translate("The scores are not standardized to variance 1.")]


def _recommend_ranking(context: Context, scoring: Scoring, rotated: Scoring) -> str:
    translate = context.translate
    shifts = np.abs(rotated.ranking - context.results.unrotated.ranking)
    if not shifts.any():
        return translate("The rotated and unrotated rankings are identical: report either.")
    if not scoring.is_rotated:
        return translate(
            "This ranking is unrotated. Report it only with the unrotated loadings; with the "
            "rotated loadings, report the rotated ranking below."
        )
    return translate(
        "Report this ranking with the rotated loadings, since it uses the same components. It "
        "differs from the unrotated ranking in {:,} rows, by up to {:,} ranks.",
        np.count_nonzero(shifts),
        shifts.max(),
    )


def _sort_rows(results: Results, ranking: np.ndarray) -> np.ndarray:
    """Return the indices of the ranked rows, by period and then by rank."""
    if results.periods is None:
        order = np.argsort(ranking, kind="stable")
    else:
        order = np.lexsort((ranking, results.periods.codes))
    return np.asarray(order[ranking[order] > 0])


def _build_means(context: Context, name: str, title: str, line: str, groups: Keys) -> Section:
    translate, scoring = context.translate, context.results.unrotated
    columns = {
        translate("count"): count_group_rows(scoring.scores, groups),
        translate("composite"): compute_group_means(scoring.composite[:, None], groups)[:, 0],
        **name_columns(context.component_names, compute_group_means(scoring.scores, groups)),
    }
    table = DisplayTable(
        title=title,
        label_header=f"{groups.title}_" if groups.title in columns else groups.title,
        row_labels=groups.names,
        columns=columns,
        fixed_point=context.is_dimensionless,
        missing_text="",
    )
    return Section(name=name, title=title, lines=[line], table=table, limits=context.short_limits)


def _format_sum(factors: np.ndarray, symbols: Sequence[str], number_format: str = "") -> str:
    """Format a linear combination, such as ``0.5000 Z1 - 0.2500 Z2``."""
    # Under `scale="center"`, coefficients can be too small for four decimals.
    number_format = number_format or (".4f" if np.abs(factors).max() >= 0.05 else ".3e")
    terms = [
        f"{'-' if factor < 0 else '+'} {abs(factor):{number_format}} {symbol}".rstrip()
        for factor, symbol in zip(factors[:MAX_FORMULA_TERMS], symbols, strict=False)
    ]
    if len(factors) > MAX_FORMULA_TERMS:
        terms.append("+ ...")
    text = " ".join(terms)
    return text.removeprefix("+ ") if text.startswith("+") else text.replace("- ", "-", 1)
