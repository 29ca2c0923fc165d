"""A path together with options for reading it."""

import codecs
import os
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real

from xpca._lib.paths import PathLike
from xpca._lib.validation import validate_choice

DELIMITERS = {"comma": ",", "tab": "\t", "semicolon": ";", "bar": "|", "space": " "}


@dataclass(frozen=True)
class Sheet:
    """A file with options that override layout detection. Accepted wherever a path is.

    Parameters
    ----------
    path : str or path-like
        A file, or a directory of files.
    name : str or int, optional
        The sheet of a workbook, by name or by position from 1, or the variable of a MATLAB file.
    encoding : str, optional
        The encoding of a text file.
    delimiter : str, optional
        One character, or "comma", "tab", "semicolon", "bar" or "space".
    decimal : {".", ","}, optional
        The decimal separator. The other character may then separate thousands.
    header : int, optional
        The number of the row that names the columns, from 1, or 0 if there is none.
    skip : collection of int or str, optional
        Rows to exclude, by row number from 1 or by label.
    keep : collection of int or str, optional
        Rows that are samples although they look like summaries or footnotes, by row number from 1
        or by label.
    na_values : collection of str or float, optional
        Further markers of a missing value, such as -999 or "ND".
    transpose : bool, default=False
        Whether the samples are in columns and the variables in rows.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "table.csv")
    ...     _ = path.write_text("a;b\\n1,5;2\\n2,5;-999\\n4;3\\n6;9\\n")
    ...     model = xpca.fit(xpca.Sheet(path, na_values=[-999]), missing="drop")
    >>> model.n_samples
    3
    """

    path: PathLike
    name: str | int | None = None
    _: KW_ONLY
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header: int | None = None
    skip: Collection[int | str] = ()
    keep: Collection[int | str] = ()
    na_values: Collection[str | float] = ()
    transpose: bool = False

    def __post_init__(self) -> None:
        if self.encoding is not None:
            try:
                b"a".decode(codecs.lookup(self.encoding).name, "ignore")
            except (LookupError, TypeError):
                raise ValueError(
                    "`encoding` must be a text encoding, such as utf-8, gb18030, cp1252 or utf-16; "
                    f"got {self.encoding!r}."
                ) from None
        validate_choice("decimal", self.decimal, (".", ",", None))
        if self.delimiter is not None:
            delimiter = DELIMITERS.get(self.delimiter, str(self.delimiter).replace("\\t", "\t"))
            if len(delimiter) != 1 or delimiter in '"\r\n':
                raise ValueError(
                    f"`delimiter` must be one character or one of {', '.join(DELIMITERS)}; got "
                    f"{self.delimiter!r}."
                )
            object.__setattr__(self, "delimiter", delimiter)
        if self.header is not None and not (isinstance(self.header, Integral) and self.header >= 0):
            raise ValueError(f"`header` must be a row number, or 0 for none; got {self.header!r}.")
        if self.transpose not in (True, False):
            raise ValueError(f"`transpose` must be True or False; got {self.transpose!r}.")
        for option in "skip", "keep", "na_values":
            value = getattr(self, option)
            items = frozenset([value] if isinstance(value, str | Real) else value)
            numbers = [item for item in items if not isinstance(item, str)]
            if option == "na_values":
                if not all(isinstance(number, Real) for number in numbers):
                    raise ValueError(f"`na_values` takes strings and numbers; got {value!r}.")
            elif not all(isinstance(number, Integral) and int(number) > 0 for number in numbers):
                raise ValueError(f"`{option}` takes labels and row numbers from 1; got {value!r}.")
            object.__setattr__(self, option, items)

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return os.fspath(self.path)
