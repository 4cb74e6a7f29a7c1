"""How the sections of a scaffold train: the Beta distribution of each one's noise, and its weight."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tokpack.core.errors import TokpackError, first_line, listing, shorten, suggestion
from tokpack.core.options import number
from tokpack.core.ragged import offsets_of

Sections = dict[str, dict[str, Any]]
# For a block in no section: prose, an end token, or an invalid answer, whose section is "".
PLAIN: dict[str, Any] = {"loss_weight": 1.0, "noise": [1.0, 1.0]}


def read_sections(source: Any) -> Sections:
    """The sections of a `Scaffold`, a mapping, a schema or a built dataset."""
    if isinstance(source, Mapping) and not source:
        return {}
    # Imported late, since they load tokenizers and the Hub client.
    from tokpack.processors import Scaffold
    from tokpack.processors.scaffold.schema import load_schema

    if isinstance(source, Scaffold):
        source = source.sections
    elif isinstance(source, str | os.PathLike):
        source = load_schema(_schema_at(source)).training()
    elif not isinstance(source, Mapping):
        raise TokpackError(
            f"sections must be a Scaffold, a schema or an output folder, not {shorten(source)}."
        )
    elif isinstance(source.get("mask_token"), str):
        source = load_schema(source).training()
    if not source:
        raise TokpackError("sections names no section. Give Scaffold a schema, or leave it out.")
    return {name: _checked(name, settings) for name, settings in source.items()}


def section_numbers(
    sections: Sections, names: list[list[str]], rows: np.ndarray, blocks: np.ndarray
) -> np.ndarray:
    """Each stored block's index in `sections`, or -1 for a plain block."""
    indices = {"": -1} | {name: index for index, name in enumerate(sections)}
    try:
        numbers = [indices[name] for row in names for name in row]
    except KeyError as error:
        unknown = error.args[0]
        row = next(index for index, row in enumerate(names) if unknown in row)
        raise TokpackError(
            f"Row {row} of the batch has the section {shorten(unknown)}, and sections has only "
            f"{listing(sections)}. Give the schema that built the rows, or add the section: "
            f"sections=collator.sections | {{{shorten(unknown)}: {{}}}}."
        ) from None
    counts = np.array([len(row) for row in names])
    if (is_nameless := blocks >= counts[rows]).any():
        raise TokpackError(
            f"Row {rows[is_nameless.argmax()]} of the batch has more blocks in block_idx than names "
            "in block_section. Make both with one Scaffold."
        )
    return np.array([*numbers, -1])[np.where(blocks < 0, -1, offsets_of(counts)[rows] + blocks)]


def _schema_at(location: str | os.PathLike[str]) -> Any:
    """A dataset's schema, or else `location` itself, which is then a file or a preset's name."""
    from tokpack.processors.scaffold.schema import SCHEMA_FILE

    path = Path(location).expanduser()
    if (path / SCHEMA_FILE).is_file():
        return path / SCHEMA_FILE
    may_be_remote = "/" in os.fspath(location) and path.suffix != ".json" and not path.is_file()
    if not (may_be_remote or (path / "provenance.json").is_file()):
        return location
    from tokpack.formats.locating import open_dataset

    folder = open_dataset(location)
    try:
        return json.loads(folder.read(SCHEMA_FILE))
    except (OSError, ValueError) as error:
        raise TokpackError(
            f"sections is {folder.label}, which is no preset, no schema file and no dataset with a "
            f"{SCHEMA_FILE} ({first_line(error)}). Check the path, or build it with a schema."
        ) from None


def _checked(name: str, given: Any) -> dict[str, Any]:
    where, known = f"sections[{shorten(name)}]", [*PLAIN, "steps"]
    if not isinstance(given, Mapping):
        raise TokpackError(f"{where} must be a dict such as {PLAIN}, not {shorten(given)}.")
    for key in given:
        if key not in known:
            raise TokpackError(f"{where} has the key {shorten(key)}. {suggestion(str(key), known)}")
    settings = PLAIN | dict(given)
    noise = settings["noise"]
    is_pair = isinstance(noise, list | tuple) and len(noise) == 2
    if not is_pair or not all(number(f"{where}['noise']", value, float, 0) for value in noise):
        raise TokpackError(
            f"{where}['noise'] must be the [a, b] of a Beta distribution, both above 0, "
            f"not {shorten(noise)}."
        )
    return {
        "loss_weight": number(f"{where}['loss_weight']", settings["loss_weight"], float, 0),
        "noise": [float(value) for value in noise],
    }
