"""Column access for each dataframe library. `dataframe.py` selects the implementation."""
