"""Layout detection: give each non-empty cell one role (header, row label, value or excluded).

These rules hold for every format and file size, and for a dataframe given to `analyze`.

1. An excluded row, column, sheet, variable or file that holds numbers is named in a warning.
2. A row with a number in every variable is data, unless a label in any text column names a
   summary. A verified summary is excluded, and one that cannot be verified is an error.
3. If two interpretations are plausible and give different results, reading stops and names the
   option that decides. The number format is decided from the selected columns of all the files.
4. One error lists all unparsable values, by column and count.
5. The encoding comes from one `chardet.detect` call.
"""
