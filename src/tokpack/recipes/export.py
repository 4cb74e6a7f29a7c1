"""The recipe of `export`."""

from collections.abc import Mapping
from typing import Any

from tokpack.core import limits
from tokpack.core.options import option
from tokpack.recipes.recipe import Recipe


class Export(Recipe):
    BUILDER = "export"
    IS_BUILDER = False

    cache: Any = option(
        None, "A save_to_disk folder or a dataset that holds the rows.", cli="none", recorded=False
    )
    tokenizer: Any = option(
        None, "The tokenizer that made the rows, to store with them.", cli="text", recorded=False
    )
    unit_bytes: int = option(
        256 * limits.MIB, "Bytes of the cache that go into one shard.", minimum=1
    )
    # As plain fields, these two are no options of an export.
    format: Any = "parquet"
    processors: Any = ()

    @classmethod
    def fingerprinted(cls, record: Mapping[str, Any]) -> Any:
        """Stored exports have the hash of a list as their fingerprint, and fingerprints never change."""
        full = super().fingerprinted(record)
        short = [full["builder"], full["options"], full.get("tokenizer"), full.get("sources", {})]
        return full if full["processors"] else short
