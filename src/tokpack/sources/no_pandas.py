"""Keep pyarrow from importing pandas, which takes a fifth of a small build and is never used by it.

pyarrow looks for pandas once, when it first converts a value, and goes without if that fails. It
looks again only for a call that cannot do without, and even then drops the nanoseconds of a time
that goes back into an array. So this is only for the command line, when no column is kept.
"""

import sys
from typing import Any

import pyarrow as pa


class _Refusal:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def go_without_pandas() -> None:
    """It does nothing once pandas is imported."""
    sys.meta_path.insert(0, refusal := _Refusal())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(refusal)


def use_pandas_for(kind: pa.DataType) -> None:
    """Without pandas, pyarrow has no Python type for a time in nanoseconds."""
    if "[ns" in str(kind):
        pa.array([]).to_pandas()
