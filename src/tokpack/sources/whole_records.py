"""A file's records with all their columns, for a script that changes them on their way."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from tokpack.core.errors import TokpackError
from tokpack.core.ledger import Ledger
from tokpack.sources.columns import ALL_COLUMNS
from tokpack.sources.files import FileSettings
from tokpack.sources.inputs import InputOptions
from tokpack.sources.reading import read_unit
from tokpack.sources.units import plan_units


def records_in(path: str | None, given: InputOptions) -> Iterator[dict[str, Any]]:
    """Read a file with only those of the `given` options that say how files are read."""
    how = {field.name: getattr(given, field.name) for field in dataclasses.fields(FileSettings)}
    options = InputOptions(data_files=path and [path], token=given.token, **how)
    try:
        input = options.find()
        for unit in plan_units(input, ALL_COLUMNS)["train"]:
            for records in read_unit(input, unit, ALL_COLUMNS, Ledger()):
                columns = {name: records.values(name) for name in sorted(records.columns)}
                yield from ({k: v[n] for k, v in columns.items()} for n in range(len(records)))
    except TokpackError as error:
        # No ledger is here to count a record that is skipped, so that is no remedy.
        raise TokpackError(str(error).partition("\nTo skip")[0]) from None
