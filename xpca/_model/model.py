"""`Model`, the public result of a fit, and the internal accessors of its state."""

__lazy_modules__ = [
    "numpy.typing",
    "xpca._model.group_projector",
    "xpca._model.serialization",
    "xpca._model.transform_file",
]

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from xpca._backends.devices import Device, device_context, validate_device
from xpca._backends.frameworks.entry import entry_point
from xpca._backends.frameworks.pytrees import PyTree
from xpca._backends.transfer import convert_array
from xpca._core.components.count import NComponents, validate_n_components
from xpca._core.composite import Convention, validate_convention
from xpca._core.moments.moments import Moments
from xpca._core.spectrum import Plan
from xpca._data.group_keys import GroupKeys
from xpca._data.types import GroupKeysLike, RowsLike
from xpca._lib.array import Array, Namespace, is_numpy
from xpca._lib.paths import PathLike
from xpca._lib.progress import Progress
from xpca._lib.tables import DataFrameLibrary
from xpca._model import summary
from xpca._model.group_projector import GroupProjector, bind_group_keys
from xpca._model.imputation import impute_rows
from xpca._model.projection_cache import get_cached_projector
from xpca._model.projector import Projector
from xpca._model.serialization import load_state, save_state
from xpca._model.solution import SelectedComponents, Solution
from xpca._model.state import ModelState
from xpca._model.state_operations import (
    compute_affine_map,
    convert_state,
    index_batch,
    reselect_components,
)
from xpca._model.transform_file import write_scores
from xpca._model.whitening import Whiten, validate_whiten


def _export_array(getter: Callable[["Model"], Array]) -> Callable[["Model"], Array]:
    """Make `getter` return a copy in the dtype, namespace and device of the fitted data."""

    @entry_point
    @functools.wraps(getter)
    def get_exported(model: "Model") -> Array:
        state = get_state(model)
        with device_context(state.output_array):
            copy = state.xp.astype(getter(model), state.dtype, copy=True)
            return convert_array(copy, state.output_template)

    return get_exported


@dataclass(frozen=True, eq=False, repr=False)
class Model(PyTree):
    """The principal components of a matrix, or of each matrix in a batch.

    Instances are immutable, and come from `fit`, `fit_groups`, `rolling` and `load`. Arrays have
    the namespace, device and floating-point dtype of the fitted data. In the shapes below, ``...``
    stands for the batch axes, n is the number of rows, m the number of variables and k the number
    of kept components. The scaled variables are the columns after centering, `scale` and `flip`.

    Examples
    --------
    >>> X = [[150, 38], [162, 56], [163, 51], [157, 49]]
    >>> model = xpca.fit(X, n_components=1)
    >>> model.contribution_rate.round(3)
    array([0.965, 0.035])
    >>> model.transform(X).shape
    (4, 1)
    """

    _solution: Solution
    _selected: SelectedComponents
    _output_template: Array | None
    _groups: GroupKeys | None = None

    @property
    def n_components(self) -> int | Array:
        """The number of kept components, k.

        For a batch fitted with a fraction or "kaiser", this is an array of shape (...), and the
        components of each element are padded with zeros to the largest count.
        """
        counts = self._selected.counts
        if isinstance(counts, int):
            return counts
        with device_context(self._output_array):
            return convert_array(counts, self._output_template)

    @property
    @_export_array
    def eigenvalues(self) -> Array:
        """The variance of every component in descending order, shape (..., min(n - 1, m)).

        If ``plan.route`` is "iterative", only the eigenvalues of the kept components are computed.
        """
        return self._solution.spectrum.values

    @property
    @_export_array
    def contribution_rate(self) -> Array:
        """The explained variance ratio: `eigenvalues` divided by the total variance."""
        return self._solution.spectrum.rates

    @property
    @_export_array
    def cumulative_rate(self) -> Array:
        """The cumulative sum of `contribution_rate`."""
        state = get_state(self)
        return state.xp.cumulative_sum(state.spectrum.rates, axis=-1)

    @property
    @_export_array
    def components(self) -> Array:
        """The unit eigenvectors in the scaled variables, one in each row, shape (..., k, m)."""
        return self._selected.components

    @property
    @_export_array
    def loadings(self) -> Array:
        """The eigenvectors times the square roots of their eigenvalues, shape (..., m, k)."""
        return get_state(self).loadings.mT

    @property
    @_export_array
    def correlations(self) -> Array:
        """The correlation of each scaled variable with each component, shape (..., m, k)."""
        state = get_state(self)
        xp, variances = state.xp, state.spectrum.variances
        deviations = xp.sqrt(xp.where(variances == 0, xp.inf, variances))
        return state.loadings.mT / deviations[..., None]

    @property
    @_export_array
    def communalities(self) -> Array:
        """The variance of each scaled variable that the kept components explain, shape (..., m)."""
        state = get_state(self)
        return state.xp.sum(state.loadings**2, axis=-2)

    @property
    @_export_array
    def composite_weights(self) -> Array:
        """The weight of each scaled variable in the composite score, shape (..., m)."""
        return get_state(self).compute_composite_direction()[..., 0, :]

    @property
    @_export_array
    def mean(self) -> Array:
        """The mean of each variable in the units and signs of the data, shape (..., m)."""
        state = get_state(self)
        return state.mask_invalid(state.statistics.mean)

    @property
    @_export_array
    def scale(self) -> Array:
        """The positive divisor of each centered variable, shape (..., m)."""
        state = get_state(self)
        return state.mask_invalid(state.statistics.from_units(state.solution.scaling.divisor))

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The names of the m variables, or None if the data had no column names."""
        return self._solution.columns.names

    @property
    @entry_point
    def n_samples(self) -> int | float | Array:
        """The number of rows used, or their total weight; shape (...) if it varies in a batch."""
        with device_context(self._output_array):
            n_samples = self._solution.scaling.statistics.n_samples
            if isinstance(n_samples, int | float):
                return n_samples
            return convert_array(n_samples, self._output_template)

    @property
    def moments(self) -> Moments | None:
        """The mergeable `Moments` of the data, or None if the fit did not form or keep them."""
        moments = self._solution.moments
        if moments is None:
            return None
        return replace(moments, _output_template=self._output_template)

    @property
    @entry_point
    def valid(self) -> Array:
        """Whether the fit of each batch element succeeded, shape (...)."""
        valid = self._solution.valid
        if is_numpy(valid):
            valid = np.asarray(valid)  # a NumPy scalar becomes a 0-d array
        with device_context(self._output_array):
            return convert_array(valid, self._output_template)

    @property
    def groups(self) -> np.ndarray | None:
        """The key of each batch element from `fit_groups` or `rolling`, or None."""
        return None if self._groups is None else self._groups.keys()

    @property
    def plan(self) -> Plan:
        """The method (``plan.route``), kernels and device that the fit used."""
        return self._solution.plan

    @entry_point
    def transform(
        self,
        X: RowsLike,
        whiten: Whiten = False,
        *,
        by: GroupKeysLike | None = None,
        device: Device = None,
    ) -> Any:
        """Compute the scores of rows.

        Parameters
        ----------
        X : array of shape (..., n, m), dataframe, sparse matrix, chunks, path or Dask collection
            Rows with the columns of the fitted data. Named columns are matched by name.
        whiten : bool or "zca", default False
            If True, scores have unit variance, and are zero for a component below the noise floor.
            "zca" also rotates them back to the scaled variables, which gives m columns.
        by : column name, list of names or array of shape (n,), optional
            For a model with `groups`, the group key of each row, as in `fit_groups`. Each row is
            scored by the model of its group. Defaults to the key columns of the fit.
        device : {"cuda", "auto"}, optional
            Whether rows in host memory are scored on the GPU, as in `fit`. The scores are returned
            on the host.

        Returns
        -------
        array of shape (..., n, k), dataframe, iterator of chunks or Dask collection
            The same kind of container as `X`. Dask output is lazy. With `by`, the shape is (n, k).

        Notes
        -----
        ``whiten="zca"`` forms an m x m matrix. In PyTorch and JAX, its first and second derivatives
        are exact at equal eigenvalues if the model has the `moments` of complete rows. Otherwise,
        equal kept eigenvalues raise `ValueError`, or give a NaN gradient under a trace.

        Examples
        --------
        >>> model = xpca.fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], 1, scale="center")
        >>> model.transform([[6.0, 8.0]]).round(6)
        array([[5.]])
        """
        state = get_state(self)
        validate_whiten(whiten)
        projector = get_cached_projector(self, state, ModelState.build_score_projector, whiten)
        return _bind_groups(state, projector, X, by, device).transform(X)

    @entry_point
    def inverse_transform(
        self,
        F: RowsLike,
        whiten: Whiten = False,
        *,
        by: GroupKeysLike | None = None,
        device: Device = None,
    ) -> Any:
        """Reconstruct rows from their scores.

        Parameters
        ----------
        F : array of shape (..., n, k), dataframe, chunks or Dask collection
            Scores from `transform`.
        whiten : bool or "zca", default False
            The value that was passed to `transform`.
        by : column name, list of names or array of shape (n,), optional
            The group key of each row, as in `transform`.
        device : {"cuda", "auto"}, optional
            As in `transform`.

        Returns
        -------
        array of shape (..., n, m), dataframe, iterator of chunks or Dask collection
            Rows in the units of the fitted data.

        Examples
        --------
        >>> model = xpca.fit([[0.0, 0.0], [3.0, 4.0], [6.0, 8.0]], 1, scale="center")
        >>> model.inverse_transform([[5.0]]).round(6)
        array([[6., 8.]])
        """
        state = get_state(self)
        validate_whiten(whiten)
        projector = get_cached_projector(self, state, ModelState.build_inverse_projector, whiten)
        return _bind_groups(state, projector, F, by, device).transform(F)

    @entry_point
    def impute(self, X: RowsLike) -> Any:
        """Replace missing values by their expected values, given the rest of their row.

        The prediction uses the selected components, as in probabilistic PCA. It is shrunk toward
        the mean in rows with few observed values. Any model can impute, but a fit with
        ``missing="em"`` is the most accurate for incomplete data.

        Parameters
        ----------
        X : array of shape (..., n, m), dataframe, sparse matrix, chunks, path or Dask collection
            Rows, as in `transform`, in which NaN marks a missing value. It is not modified.

        Returns
        -------
        array of shape (..., n, m), dataframe, sparse matrix, iterator of chunks or Dask collection
            The model's variables, with the observed values unchanged. A column that had no
            observed value in the fit keeps its NaN.

        Examples
        --------
        >>> model = xpca.fit([[1.0, 10.0], [2.0, 20.0], [3.0, 30.0]], 1)
        >>> model.impute([[4.0, np.nan]]).round(6)
        array([[ 4., 40.]])
        """
        return impute_rows(get_state(self), X)

    @entry_point
    def composite(
        self,
        X: RowsLike,
        convention: Convention = "textbook",
        *,
        by: GroupKeysLike | None = None,
        device: Device = None,
    ) -> Any:
        """Compute the composite score: the sum of scores weighted by `contribution_rate`.

        Parameters
        ----------
        X : array of shape (..., n, m), dataframe, sparse matrix, chunks, path or Dask collection
            Rows, as in `transform`.
        convention : {"textbook", "rescaled", "standardized", "standardized-rescaled"}
            "rescaled" normalizes the weights to sum to 1, "standardized" sums scores of unit
            variance, and "standardized-rescaled" does both. The default does neither.
        by : column name, list of names or array of shape (n,), optional
            The group key of each row, as in `transform`.
        device : {"cuda", "auto"}, optional
            As in `transform`.

        Returns
        -------
        array of shape (..., n), iterator of chunks or Dask collection
            The composite score of each row.
        """
        state = get_state(self)
        validate_convention(convention)
        projector = get_cached_projector(
            self, state, ModelState.build_composite_projector, convention
        )
        return _bind_groups(state, projector, X, by, device).transform(X)

    @entry_point
    def ranking(
        self,
        X: RowsLike,
        convention: Convention = "textbook",
        *,
        by: GroupKeysLike | None = None,
        device: Device = None,
    ) -> Array:
        """Rank rows by their composite score.

        Parameters
        ----------
        X : array of shape (..., n, m), dataframe, sparse matrix, chunks, path or Dask collection
            Rows, as in `transform`.
        convention : {"textbook", "rescaled", "standardized", "standardized-rescaled"}
            The definition of the score, as in `composite`.
        by : column name, list of names or array of shape (n,), optional
            The group key of each row, as in `transform`. Rows are ranked within their group.
        device : {"cuda", "auto"}, optional
            As in `transform`.

        Returns
        -------
        integer array of shape (..., n)
            1 for the highest score. Tied rows share the smallest rank, and a row whose score is
            NaN gets 0.

        Examples
        --------
        >>> X = [[150, 38], [162, 56], [163, 51], [157, 49]]
        >>> xpca.fit(X).ranking(X).tolist()
        [4, 1, 2, 3]
        """
        state = get_state(self)
        validate_convention(convention)
        projector = get_cached_projector(
            self, state, ModelState.build_composite_projector, convention
        )
        return _bind_groups(state, projector, X, by, device).rank_rows(X)

    @entry_point
    def to_affine(self, whiten: Whiten = False) -> tuple[Array, Array]:
        """Export `transform` as one linear layer: ``X @ weight.T + bias``.

        Centering, scaling and `flip` are folded into the result. `X` has the m variables as its
        columns, in the order in which `inverse_transform` returns them, and no missing values.

        Parameters
        ----------
        whiten : bool or "zca", default False
            As in `transform`. With "zca", k is m in the shapes below.

        Returns
        -------
        weight : array of shape (..., k, m)
            The matrix, in the layout of ``torch.nn.Linear`` and ``faiss.LinearTransform``.
        bias : array of shape (..., k)
            The offset.

        Notes
        -----
        `transform` centers before it multiplies, and a linear layer does not. The layer loses about
        ``log10(abs(mean) / standard deviation)`` significant digits.

        Examples
        --------
        >>> X = np.array([[150.0, 38.0], [162.0, 56.0], [163.0, 51.0], [157.0, 49.0]])
        >>> model = xpca.fit(X, n_components=1)
        >>> weight, bias = model.to_affine()
        >>> np.allclose(X @ weight.T + bias, model.transform(X))
        True
        """
        return compute_affine_map(get_state(self), whiten)

    def transform_file(
        self,
        source: PathLike | Sequence[PathLike],
        output: PathLike,
        *,
        whiten: Whiten = False,
        composite: bool = False,
        label: str | Sequence[str] | None = None,
        passthrough: str | Sequence[str] = (),
        dtype: DTypeLike | None = None,
        device: Device = None,
        progress: Progress = None,
    ) -> int:
        """Write the scores of one or more files to a file, in constant memory.

        Parameters
        ----------
        source : path or list of paths
            The files to score, in any format that `fit` reads.
        output : path
            A .npy, .parquet or .csv file, which is written atomically. An existing file is
            replaced only if it is an earlier output of this method. In Parquet, the scores of a
            vector column form a vector column of the same name.
        whiten : bool or "zca", default False
            As in `transform`.
        composite : bool, default False
            Whether to append the composite score as the last column.
        label : str or list of str, optional
            The columns of row labels to copy to a Parquet or CSV output, after any saved index.
            Without `label` and `passthrough`, every identifying column is copied.
        passthrough : str or list of str, default ()
            Columns to copy to a Parquet or CSV output, in this order.
        dtype : {"float16", "float32", "float64"}, optional
            The dtype of the scores. Defaults to that of the input.
        device : {None, "cuda", "auto"}, optional
            As in `fit`.
        progress : bool or callable, optional
            As in `fit`.

        Returns
        -------
        int
            The number of rows written.

        Notes
        -----
        An earlier .npy output is recognized by the padding of its header, and a Parquet output by
        its footer. CSV has no metadata, so any file with the layout of an output is replaced: an
        unquoted header of the same copied columns and PC1 to PCk, with all text values quoted.
        """
        state = get_state(self)
        projectors = [state.build_score_projector(whiten)]
        if composite:
            projectors.append(state.build_composite_projector())
        return write_scores(
            projectors,
            source,
            output,
            label=label,
            passthrough=passthrough,
            dtype=dtype,
            device=device,
            progress=progress,
        )

    def eigenvalue_table(self, library: DataFrameLibrary | None = None) -> Any:
        """Return the eigenvalues as a dataframe.

        Parameters
        ----------
        library : {"pandas", "polars", "pyarrow"}, optional
            Defaults to the first of these that is installed.

        Returns
        -------
        dataframe
            One row for each component, with the columns "eigenvalue", "contribution_rate",
            "cumulative_rate" and "kept".
        """
        return summary.build_eigenvalue_table(get_state(self)).to_dataframe(library)

    def loading_table(self, library: DataFrameLibrary | None = None) -> Any:
        """Return `loadings` as a dataframe.

        Parameters
        ----------
        library : {"pandas", "polars", "pyarrow"}, optional
            Defaults to the first of these that is installed.

        Returns
        -------
        dataframe
            One labeled row for each variable, and one column for each kept component.
        """
        return summary.build_loading_table(get_state(self)).to_dataframe(library)

    def save(self, path: PathLike, *, compact: bool = False) -> None:
        """Write the model to a file that `load` reads.

        Parameters
        ----------
        path : path
            The file, conventionally with the suffix .npz. It is replaced atomically.
        compact : bool, default False
            If True, omit the moments and the eigenvectors that are not kept, and store the
            components in the dtype of the data. The loaded model scores rows as this one does,
            but its `moments` are None and `select` cannot increase the number of components.
        """
        save_state(get_state(self), path, compact=compact)

    @entry_point
    def select(self, n_components: NComponents) -> "Model":
        """Change the number of kept components without reading the data again.

        Parameters
        ----------
        n_components : float, int, "kaiser" or "all"
            As in `fit`.

        Returns
        -------
        Model
            A model that shares this model's decomposition.

        Raises
        ------
        ValueError
            If the fit did not compute enough components.

        Warns
        -----
        PrecisionWarning
            If an added component is below the noise floor of the method that the fit used.

        Examples
        --------
        >>> model = xpca.fit([[150, 38], [162, 56], [163, 51], [157, 49]], n_components=1)
        >>> model.select("all").components.shape
        (2, 2)
        """
        state = get_state(self)
        rule = validate_n_components(n_components, state.statistics.row_count, state.variable_count)
        if rule == state.selected.n_components:
            return self
        return build_model(reselect_components(state, rule))

    def to(self, xp: Namespace, device: Any = None) -> "Model":
        """Move the model to another array namespace or device.

        Parameters
        ----------
        xp : module
            An array namespace, such as ``numpy``, ``cupy``, ``torch`` or ``jax.numpy``.
        device : device of `xp`, optional
            Defaults to the default device of `xp`.

        Returns
        -------
        Model
            A model whose attributes are arrays of `xp` on `device`.
        """
        return build_model(convert_state(get_state(self), xp, device))

    @entry_point
    def __getitem__(self, index: Any) -> "Model":
        """Index the batch axes, and return the model of one element or of a smaller batch."""
        return build_model(index_batch(get_state(self), index))

    def group(self, key: Hashable) -> "Model":
        """Return the model of one group.

        Parameters
        ----------
        key : hashable
            An item of `groups`; a tuple if the fit had several key columns.

        Returns
        -------
        Model
            The batch element that has this key.
        """
        return self[get_state(self).require_groups().get_index(key)]

    def __repr__(self) -> str:
        if not self._has_values:
            row_count = self._solution.scaling.statistics.row_count
            shape = summary.format_shape(row_count, len(self._solution.columns.indices))
            return f"PCA of {shape}, without values"
        return summary.format_model_text(get_state(self))

    def _repr_html_(self) -> str | None:
        state = get_state(self)
        if not self._has_values or state.batch_shape:
            return None
        return summary.format_model_html(state)

    @property
    def _stored_array(self) -> Array:
        return self._selected.components


def load(path: PathLike) -> Model:
    """Read a model that `Model.save` wrote, in this or any earlier release.

    The file contains no pickled objects, so loading it cannot run code.

    Parameters
    ----------
    path : path
        The saved model.

    Returns
    -------
    Model
        A model with NumPy arrays. `Model.to` converts it to another namespace.

    Raises
    ------
    ValueError
        If the file is corrupt, is not an xpca model, or has a newer format version.
    """
    return build_model(load_state(path))


def get_state(model: Model) -> ModelState:
    """Return the internal state of `model`. No array is copied."""
    return ModelState(
        solution=model._solution,
        selected=model._selected,
        output_template=model._output_template,
        groups=model._groups,
    )


def build_model(state: ModelState) -> Model:
    """Return the public model that has this internal state."""
    return Model(
        _solution=state.solution,
        _selected=state.selected,
        _output_template=state.output_template,
        _groups=state.groups,
    )


def _bind_groups(
    state: ModelState, projector: Projector, data: Any, by: Any, device: Device
) -> "Projector | GroupProjector":
    if device is not None:
        validate_device(device)
        projector = projector._replace(device=device)
    if by is None and state.groups is None:
        return projector
    return bind_group_keys(projector, state.require_groups(), data, by)
