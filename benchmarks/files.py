"""Measure the time and peak memory of `xpca fit` and `xpca transform` on large files.

Each command runs in a new process, on about 0.4 GB and on ten times as many rows. The temporary
files need 6 GB. Linux only, because the peak resident size is read from /proc.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import xpca
from benchmarks.datasets import make_correlated
from benchmarks.harness import IS_QUICK, format_row, print_header

BLOCK_SHAPE = (200_000, 32)
BLOCK_COUNTS = {"npy": 8, "parquet": 8, "arrow": 8, "csv": 4}
ARROW_WRITERS = {
    ".parquet": pyarrow.parquet.ParquetWriter,
    ".arrow": pa.ipc.new_file,
    ".csv": pyarrow.csv.CSVWriter,
}
COMMAND_SCRIPT = """
import sys
from benchmarks.harness import read_process_memory
from xpca._cli.main import main
status = main(sys.argv[1:])
print(read_process_memory("VmHWM"))
sys.exit(status)
"""


def write_repeated_block(path, block, block_count):
    """Write with the libraries' defaults, which give Parquet row groups of a million rows."""
    row_count, column_count = block.shape
    if path.suffix == ".npy":
        shape = (block_count * row_count, column_count)
        with path.open("wb") as file:
            header = {"descr": "<f8", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
            for _ in range(block_count):
                block.tofile(file)
        return
    table = pa.table({f"x{index}": column for index, column in enumerate(block.T.copy())})
    with ARROW_WRITERS[path.suffix](path, table.schema) as writer:
        writer.write_table(pa.concat_tables([table] * block_count))


def measure_command(*arguments):
    """Return the table columns for one command: seconds, and peak resident megabytes."""
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", COMMAND_SCRIPT, *arguments])
    seconds = time.perf_counter() - start
    return [f"{seconds:.1f}", round(int(output.split()[-1]) / 1e6)]


def measure_format(file_format, block, block_count, parent_directory):
    """Fit and transform one file, and return its table row."""
    with tempfile.TemporaryDirectory(dir=parent_directory) as directory:
        data_path = Path(directory, f"data.{file_format}")
        model_path = Path(directory, "model.npz")
        scores_path = Path(directory, "scores." + file_format.replace("arrow", "parquet"))
        write_repeated_block(data_path, block, block_count)
        fit_columns = measure_command("fit", data_path, "-k", "3", "-o", model_path)
        transform_columns = measure_command("transform", model_path, data_path, "-o", scores_path)
        expected = np.linalg.eigvalsh(np.corrcoef(block.T))[::-1]
        np.testing.assert_allclose(xpca.load(model_path).eigenvalues, expected, rtol=1e-9)
        gigabytes = f"{data_path.stat().st_size / 1e9:.2f}"
    row_count = f"{block_count * len(block):,}"
    return format_row(file_format, row_count, gigabytes, *fit_columns, *transform_columns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", choices=BLOCK_COUNTS, help="default: all")
    parser.add_argument("--directory", help="parent of the temporary files")
    options = parser.parse_args()
    block = make_correlated(np.random.default_rng(0), BLOCK_SHAPE)
    print_header(["Format"], ["Rows", "GB", "fit, s", "Peak, MB", "transform, s", "Peak, MB"])
    for file_format in options.formats or BLOCK_COUNTS:
        block_counts = [BLOCK_COUNTS[file_format]]
        if not IS_QUICK:
            measure_format(file_format, block, 1, options.directory)  # compiles the kernels
            block_counts.append(10 * BLOCK_COUNTS[file_format])
        for block_count in block_counts:
            print(measure_format(file_format, block, block_count, options.directory), flush=True)


if __name__ == "__main__":
    main()
