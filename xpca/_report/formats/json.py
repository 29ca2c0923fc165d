"""Every result as JSON.

Programs read these keys, so they are spelled out here and never derived from field names.
"""

import json
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from xpca._analysis.bootstrap import Interval
from xpca._analysis.common.panel import compute_group_means, count_group_rows
from xpca._lib.i18n import Translator
from xpca._model.model import get_state
from xpca._report.diagnostics import find_cautions
from xpca._report.formats import has_marker
from xpca._report.results import Results, Scoring

IDENTIFYING_KEYS = {"labels", "features", "eigenvalues", "contribution_rate", "ranking", "cautions"}


def build_dict(results: Results, translate: Translator) -> dict[str, Any]:
    """Return lists, strings and numbers. A result that is absent or NaN is None."""
    model, adequacy, rotation = results.model, results.adequacy, results.rotation
    bootstrap, clusters, regression = results.bootstrap, results.clusters, results.regression
    groups, screening, scoring = results.groups, results.screening, results.unrotated
    document: dict[str, Any] = {
        "labels": results.labels,
        "label_columns": results.label_columns,
        "features": results.features,
        "symbols": results.symbols,
        "flipped": results.flipped,
        "standardized": results.standardized,
        "correlation": results.correlation,
        "covariance": results.covariance,
        "eigenvalues": model.eigenvalues,
        "contribution_rate": model.contribution_rate,
        "cumulative_rate": model.cumulative_rate,
        "components": model.components,
        "loadings": model.loadings,
        "variable_correlations": model.correlations,
        "score_coefficients": get_state(model).whitened_components.T,
        "communalities": model.communalities,
        "mean": model.mean,
        "scale": model.scale,
        "n_components": model.n_components,
        **_build_scoring(results, scoring),
        "rank_by": results.periods and results.periods.title,
        "adequacy": adequacy and {
            "kmo": adequacy.kmo,
            "kmo_per_variable": adequacy.kmo_per_variable,
            "vif": adequacy.vif,
            "chi2": adequacy.chi2,
            "df": adequacy.df,
            "p_value": adequacy.p_value,
        },
        "rotation": rotation and results.rotated and {
            "method": rotation.method,
            "loadings": rotation.loadings,
            "variances": rotation.variances,
            "contribution_rate": rotation.contribution_rate,
            "score_coefficients": rotation.score_coefficients,
            "component_correlations": rotation.component_correlations,
            **_build_scoring(results, results.rotated),
        },
        "intervals": bootstrap and {
            "level": bootstrap.level,
            "n_resamples": bootstrap.n_resamples,
            "sign_flips": bootstrap.sign_flips,
            "ranks": _build_interval(bootstrap.ranks),
            "eigenvalues": _build_interval(bootstrap.eigenvalues),
            "loadings": _build_interval(bootstrap.loadings),
            "composite_weights": _build_interval(bootstrap.composite_weights),
        },
        "clusters": clusters and {
            "centers": clusters.centers,
            "sizes": clusters.sizes,
            "labels": clusters.labels + 1,
        },
        "regression": regression and {
            "coef": regression.coef,
            "intercept": regression.intercept,
            "standardized_coef": regression.standardized_coef,
            "r2": regression.r2,
        },
        "groups": groups and {
            "column": groups.title,
            "names": groups.names,
            "sizes": count_group_rows(scoring.scores, groups),
            "mean_scores": compute_group_means(scoring.scores, groups),
            "mean_composite": compute_group_means(scoring.composite[:, None], groups)[:, 0],
        },
        "screening": screening and {
            "threshold": screening.threshold,
            "dropped": [str(drop.variable) for drop in screening.drops],
            "eigenvalues": [drop.eigenvalue for drop in screening.drops],
            "shares": [drop.share for drop in screening.drops],
        },
        "notes": translate.format_all(results.notes),
        "cautions": translate.format_all(find_cautions(results)),
    }  # fmt: skip
    return _convert_arrays(document)


def write(file: BinaryIO, results: Results, translate: Translator) -> None:
    file.write(json.dumps(build_dict(results, translate), allow_nan=False).encode())


def is_own_output(path: Path) -> bool:
    if not has_marker(path, b'{"labels": ['):
        return False
    document = json.loads(path.read_bytes())
    return isinstance(document, dict) and document.keys() >= IDENTIFYING_KEYS


def _build_scoring(results: Results, scoring: Scoring) -> dict[str, Any]:
    panel = results.panel
    return {
        "composite_weights": scoring.variable_weights,
        "component_weights": scoring.component_weights,
        "scores": scoring.scores,
        "composite": scoring.composite,
        "ranking": scoring.ranking,
        "convention": scoring.convention,
        "panel": panel and {
            "entities": panel.entities.names,
            "periods": panel.periods.names,
            "composite": panel.pivot(scoring.composite, np.nan),
            "ranking": panel.pivot(scoring.ranking, 0),
        },
    }  # fmt: skip


def _build_interval(interval: Interval) -> dict[str, Any]:
    return {"low": interval.low, "high": interval.high}


def _convert_arrays(document: dict[str, Any]) -> dict[str, Any]:
    """Replace NumPy values by Python ones, and NaN, which JSON lacks, by None."""
    converted = {}
    for key, value in document.items():
        if isinstance(value, dict):
            converted[key] = _convert_arrays(value)
        elif isinstance(value, np.ndarray | np.generic):
            converted[key] = np.ma.masked_invalid(value).tolist()
        else:
            converted[key] = value
    return converted
