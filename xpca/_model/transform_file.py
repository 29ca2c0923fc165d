"""Stream the scores of input files to an output file."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from xpca._backends.devices import Device
from xpca._data.files.signatures import is_score_file
from xpca._data.files.source import FileSource
from xpca._data.files.writers import get_writer_class
from xpca._data.read_options import ReadOptions
from xpca._data.streams.base import ChunkOptions
from xpca._data.table import Table
from xpca._lib.paths import PathLike, atomic_write, check_output_path
from xpca._lib.progress import Progress, open_progress
from xpca._lib.validation import validate_choice
from xpca._model.projector import Projector

OUTPUT_DTYPES = "float16", "float32", "float64"


def write_scores(
    projectors: list[Projector],
    source: Any,
    output: PathLike,
    *,
    label: str | Sequence[str] | None,
    passthrough: str | Sequence[str],
    dtype: DTypeLike | None,
    device: Device,
    progress: Progress,
) -> int:
    """Write the outputs of all `projectors` side by side, and return the number of rows."""
    writer_class = get_writer_class(Path(output))
    passthrough = (passthrough,) if isinstance(passthrough, str) else tuple(passthrough)
    if (label is not None or passthrough) and not writer_class.keeps_labels:
        option = "passthrough" if passthrough else "label"
        raise ValueError(f"`{option}` requires a .parquet or .csv output; got {output}.")
    output_dtype = None if dtype is None else _validate_dtype(dtype)
    projectors = [projector.to_host() for projector in projectors]
    read_options = ReadOptions(
        label=label, passthrough=passthrough, keep_labels=writer_class.keeps_labels
    )
    files = projectors[0].open_stream(source, read_options)
    if not isinstance(files, FileSource):
        raise TypeError(
            f"source must be a path or a list of paths; got {type(source).__name__}. "
            "Use transform for data in memory."
        )
    projectors = [
        projector._replace(device=device)
        .resolve_device(files)
        .pin_kernel(files.estimated_row_count)
        for projector in projectors
    ]
    use_gpu = projectors[0].device == "cuda"
    score_names = [
        str(name) for projector in projectors for name in projector.output_labels or ["composite"]
    ]

    copied_names = _select_copied_columns(files) if writer_class.keeps_labels else ()
    copied_indices = list(map(files.labels.index, copied_names))

    def encode_chunk(table: Table) -> Any:
        parts = [projector.project_table(table) for projector in projectors]
        scores = parts[0] if len(parts) == 1 else np.column_stack(parts)
        return writer.encode([table.row_labels[index] for index in copied_indices], scores)

    with open_progress(progress) as report_progress, atomic_write(output) as file:
        writer = writer_class(
            file,
            copied_names,
            score_names,
            output_dtype or files.template.dtype,
            vector_name=files.vector_name,
            vector_length=len(projectors[0].output_labels or ()),
        )
        with closing(writer):
            is_own_output = partial(is_score_file, copied_columns=writer.label_names)
            check_output_path(output, files.paths, is_own_output)
            chunk_options = ChunkOptions(on_calling_thread=use_gpu)
            with closing(files.map_chunks(encode_chunk, report_progress, chunk_options)) as chunks:
                for chunk in chunks:
                    writer.write(chunk)
    return files.row_count or 0


def _validate_dtype(dtype: DTypeLike) -> np.dtype:
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = str(dtype)
    validate_choice("dtype", name, OUTPUT_DTYPES)
    return np.dtype(name)


def _select_copied_columns(files: FileSource) -> tuple[str, ...]:
    """Return the requested columns, or by default every identifying column."""
    options = files.options
    if options.label is None:
        return tuple(dict.fromkeys(options.passthrough)) or files.labels
    return tuple(dict.fromkeys([*files.index_names, *files.key_labels, *options.passthrough]))
