"""The command-line flags that stand for processors."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokpack.core.errors import TokpackError, named
from tokpack.core.options import Options, option, strings
from tokpack.processors.blocks import Blocks
from tokpack.processors.for_trainer import ForTrainer, Trainer
from tokpack.processors.pipeline import as_processors
from tokpack.processors.positions import Positions
from tokpack.processors.processor import Processor
from tokpack.processors.reduce_vocab import COLUMNS, Missing, ReduceVocab

# The order in which flags run their processors.
_ORDER = (Positions, Blocks, ForTrainer, ReduceVocab)


class ProcessorFlags(Options):
    positions: bool = option(False, "Add position_ids and labels that keep documents apart.")
    positions_eos_id: int | None = option(
        None, "The same for rows with no seq_lengths, whose documents end with this id.", minimum=0
    )
    blocks: int | None = option(
        None, "Add block_idx and turn_idx for blocks of N tokens.", minimum=1
    )
    blocks_eos_id: int | None = option(
        None, "Count blocks from the first token of documents that end with this id.", minimum=0
    )
    for_trainer: Trainer | None = option(
        None, "Add the columns that this trainer reads, with labels shifted if it wants that."
    )
    reduce_vocab: str | None = option(
        None, "Turn ids into the reduced ids of the map in this folder.", holds="paths"
    )
    reduce_columns: tuple[str, ...] = option(
        (),
        "A column to reduce. Default: input_ids and labels.",
        convert=strings,
        cli="repeated",
        flag="--reduce-column",
    )
    reduce_missing: Missing = option("error", "What becomes of an id that the map lacks.")
    reduce_unk_id: int | None = option(
        None, "The original id to put for a missing one, if not the unknown token's.", minimum=0
    )

    def processors(self) -> list[Processor]:
        chosen: list[Processor] = []
        if self.positions or self.positions_eos_id is not None:
            chosen.append(Positions(self.positions_eos_id))
        if self.blocks:
            chosen.append(Blocks(self.blocks, self.blocks_eos_id))
        elif self.blocks_eos_id is not None:
            raise TokpackError(
                f"{named('blocks_eos_id')} needs a block size. Give it with {named('blocks')}."
            )
        if self.for_trainer:
            chosen.append(ForTrainer(self.for_trainer))
        details = self.reduce_columns or COLUMNS, self.reduce_missing, self.reduce_unk_id
        if self.reduce_vocab is not None:
            chosen.append(ReduceVocab(self.reduce_vocab, *details))
        elif any(name.startswith("reduce_") for name in self.changed()):
            raise TokpackError(
                f"Reducing needs a map. Name its folder with {named('reduce_vocab')}."
            )
        return chosen


def with_processors(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The same keywords, with the processors of any of these flags ahead of the given ones."""
    flags = ProcessorFlags.among(keywords)
    others = {name: value for name, value in keywords.items() if name not in flags}
    if flags:
        given = as_processors(others.get("processors"))
        others["processors"] = [*ProcessorFlags(**flags).processors(), *given]
    return others


def flag_values(processors: Sequence[Processor]) -> dict[str, Any] | None:
    """The flags that give exactly these processors in this order, if there are any."""
    kinds = [type(processor) for processor in processors]
    if kinds != [kind for kind in _ORDER if kind in kinds]:
        return None
    values: dict[str, Any] = {}
    for step in processors:
        if isinstance(step, Positions):
            values |= {"positions": step.eos_id is None, "positions_eos_id": step.eos_id}
        elif isinstance(step, Blocks):
            if step.grid != Blocks.grid:
                return None
            values |= {"blocks": step.block_size, "blocks_eos_id": step.eos_id}
        elif isinstance(step, ForTrainer):
            values |= {"for_trainer": step.name}
        elif isinstance(step, ReduceVocab):
            values |= {
                "reduce_vocab": "vocab",  # The output folder's copy.
                "reduce_columns": () if step.columns == COLUMNS else step.columns,
                "reduce_missing": step.missing,
                "reduce_unk_id": step.unk_id,
            }
    return ProcessorFlags(**values).changed()
