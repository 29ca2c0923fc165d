"""The part of a model that maps rows to scores, small enough to send to every worker."""

from collections.abc import Callable
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from xpca._backends.devices import Device, device_context, should_offload_to_gpu
from xpca._backends.dispatch import Backend
from xpca._backends.transfer import as_kernel_array, convert_array, is_same_device
from xpca._core.columns import Columns
from xpca._core.em.imputation import Imputer
from xpca._core.projection import Projection, RowContext, project, project_sparse
from xpca._core.ranking import rank_scores
from xpca._core.scaling import Scaling
from xpca._core.value_checks import Labels
from xpca._core.weights import Missing
from xpca._data.open import open_stream
from xpca._data.read_options import ReadOptions, match_model_columns
from xpca._data.streams.base import ScoreFunction, StreamSource
from xpca._data.table import Table
from xpca._lib.array import Array, get_cuda_index, is_numpy, is_on_host, map_arrays, to_host
from xpca._lib.errors import DeviceError
from xpca._lib.tracing import is_tracked, is_transform_wrapped

type ProjectionBuilder = Callable[[Array, Scaling, Array], Projection]

MAX_PINNED_ROWS = 2**20  # also applies to a stream of unknown length


class Projector(NamedTuple):
    """An affine map of rows, applied to any source of data.

    Attributes
    ----------
    build : callable
        Computes the `Projection` from `directions`, `scaling` and an array of rows.
    directions : array of shape (..., k, m)
        Directions in the space of the scaled variables.
    scaling : Scaling
    model_template : array
        An array with the namespace and device of the model.
    backend : {"auto", "portable"}
    missing : str
        The policy for NaN in the input rows.
    input_columns : Columns
        The columns that the input must have.
    output_labels : sequence or None
        The names of the output columns, or None for one scalar in each row.
    output_order : tuple of int, optional
        A permutation that is applied to the output columns.
    imputer : Imputer, optional
        Replaces missing values if `missing` is "em".
    empty_columns : bool array of shape (..., m), optional
        The columns with no observed value in the fit, in which NaN is ignored.
    device : {None, "cuda", "auto"}
        Whether host rows are projected on the GPU.
    pinned_row_count : int, optional
        The row count that selects the kernel for dense host rows, which overrides `backend`.
    """

    build: ProjectionBuilder
    directions: Array
    scaling: Scaling
    model_template: Array
    backend: Backend
    missing: Missing
    input_columns: Columns
    output_labels: Labels | None
    output_order: tuple[int, ...] | None = None
    imputer: Imputer | None = None
    empty_columns: Array | None = None
    device: Device = None
    pinned_row_count: int | None = None

    def transform(self, data: Any) -> Any:
        """Project the rows of any source, and return the same kind of container."""
        if (stream := self.open_stream(data)) is not None:
            # Only the caller's own chunks are projected on the calling thread.
            projector = self if stream.scores_on_calling_thread else self.to_host()
            projector = projector.resolve_device(stream)
            if stream.scores_on_calling_thread:
                score = projector._pin_kernel_at_first_chunk()
            else:
                score = projector.pin_kernel(stream.estimated_row_count).project_table
            with device_context(stream.template, projector.device == "cuda"):
                return stream.compute_scores(score, self.output_labels)
        table = match_model_columns(data, self.input_columns)
        values = self.project_table(table)
        return values if self.output_labels is None else table.wrap(values, self.output_labels)

    def rank_rows(self, data: Any) -> Array:
        """Rank the rows of any source by their scalar output, in descending order."""
        projector = self
        if self.imputer:
            projector = self._replace(imputer=self.imputer._replace(quantize=True))
        if (stream := self.open_stream(data)) is None:
            table = match_model_columns(data, self.input_columns)
            return projector.project_table(table, rank_scores)
        projector = (
            projector.to_host().resolve_device(stream).pin_kernel(stream.estimated_row_count)
        )
        with device_context(stream.template, projector.device == "cuda"):
            scores = stream.collect_scores(projector.project_table)
        with device_context(scores):
            return convert_array(rank_scores(as_kernel_array(scores, self.backend)), scores)

    def open_stream(self, data: Any, options: ReadOptions | None = None) -> StreamSource | None:
        """Open `data` as a stream of the input columns, or return None if it is in memory."""
        if isinstance(data, np.ndarray):
            return None
        options = (options or ReadOptions())._replace(
            model_columns=self.input_columns, missing=self.missing
        )
        stream = open_stream(data, options)
        if stream is not None and self.directions.ndim > 2:
            if stream.is_convertible_to_table:
                return None
            raise ValueError(
                f"A batched model (batch shape {tuple(self.directions.shape[:-2])}) cannot score "
                "chunks, files or Dask collections. Select one batch element with model[i]."
            )
        return stream

    def resolve_device(self, stream: StreamSource) -> "Projector":
        """Return a projector whose `device` is "cuda" or None for all chunks of `stream`."""
        if self.device is None:
            return self
        k, m = self.directions.shape[-2:]
        product_count = float(stream.row_count or 0) * m * k if stream.density is None else 0
        is_offloaded = should_offload_to_gpu(stream.template, self.device, product_count, k)
        return self._replace(device="cuda" if is_offloaded else None)

    def pin_kernel(self, row_count: float) -> "Projector":
        """Return a projector whose scalar output for a row does not depend on its chunk.

        Kernels are selected by the size of a chunk and round differently, which would break ties.
        All chunks use the CPU kernel that suits `row_count` rows instead.
        """
        if self.output_labels is not None or self.backend == "portable":
            return self
        pinned_row_count = int(min(row_count, MAX_PINNED_ROWS))
        return self._replace(backend="portable", pinned_row_count=pinned_row_count)

    def _pin_kernel_at_first_chunk(self) -> ScoreFunction:
        """Return a function that scores chunks sequentially, with the kernel of the first."""
        projector = self

        def score_chunk(table: Table) -> Array:
            nonlocal projector
            projector = projector.pin_kernel(table.values.shape[0])  # no effect once pinned
            return projector.project_table(table)

        return score_chunk

    def to_host(self) -> "Projector":
        """Return a copy whose arrays are NumPy arrays."""
        return map_arrays(self, to_host)  # type: ignore[no-any-return]

    def get_projection(self, table: Table) -> Projection:
        """Return the weights and bias for the dtype of `table`, computed on the model's device."""
        with device_context(self.model_template):
            projection = self.build(self.directions, self.scaling, table.values)
            if self.output_order:
                projection = projection.reorder_outputs(self.output_order)
            if is_same_device(self.model_template, table.template) or is_tracked(projection.bias):
                return projection
            # A copy to the host synchronizes the streams of the two devices.
            return map_arrays(projection, to_host)  # type: ignore[no-any-return]

    def project_table(
        self, table: Table, postprocess: Callable[[Array], Array] | None = None
    ) -> Array:
        """Project in-memory rows on their device, and then apply `postprocess` there."""
        if is_numpy(table.values) and is_transform_wrapped(self.directions):
            table = table._replace(values=convert_array(table.values, self.directions))
        template = table.template
        projection = self.get_projection(table)
        is_offloaded = self.device is not None and self._should_offload(template, projection)
        context = RowContext(
            labels=table.columns.labels,
            locate_row=table.locate_row,
            missing=self.missing,
            imputer=self.imputer,
            empty_columns=self.empty_columns,
            is_offloaded=is_offloaded,
            pinned_row_count=self.pinned_row_count,
        )
        with device_context(template, is_offloaded):
            if template is table.values:
                rows = table.values
                # A NumPy or CuPy view of the rows would drop any gradient that the weights have.
                bias = projection.bias
                if is_offloaded or is_numpy(bias) or compat.is_cupy_array(bias):
                    uses_kernel = is_offloaded or (self.pinned_row_count and is_on_host(rows))
                    rows = as_kernel_array(rows, "auto" if uses_kernel else self.backend)
                values = project(table.select_columns(rows), projection, context, self.backend)
            else:
                mean = self.scaling.statistics.mean
                values = project_sparse(
                    table.select_columns(), projection, context, mean, self.backend
                )
            if self.output_labels is None:
                values = values[..., 0]
            return convert_array(postprocess(values) if postprocess else values, template)

    def _should_offload(self, template: Array, projection: Projection) -> bool:
        if is_tracked(projection.bias) and get_cuda_index(template) is None:
            if self.device == "cuda":
                raise DeviceError(
                    "`device='cuda'` cannot score host rows with a model that tracks a gradient. "
                    "Move the rows to the GPU instead."
                )
            return False
        return should_offload_to_gpu(template, self.device, columns=projection.weights.shape[-1])
