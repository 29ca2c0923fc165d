"""Analyses before and after a fit. Each public function has one file or one directory."""

from typing import Literal, get_args

# Defined here so that the command line can list the choices without importing `rotate`.
type RotationMethod = Literal["varimax", "quartimax", "promax", "oblimin"]
ROTATIONS = get_args(RotationMethod.__value__)
