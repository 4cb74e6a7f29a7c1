"""Noise, loss weights and an attention mask for masked and block diffusion.

Tokens fall into blocks, and in `full` mode a block is a document. Each block draws a level t, and each
of its tokens that may be noised is masked with probability t and weighs 1 / t. That is the bound of MDLM
(arXiv:2406.07524) under its linear schedule, which BD3-LM (arXiv:2503.09573) sums over blocks.
"""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_origin, get_type_hints

import numpy as np

from tokpack.core.errors import TokpackError, shorten, warn
from tokpack.core.limits import SEQ_LEN
from tokpack.core.options import check_choice, number
from tokpack.packing.documents import IGNORED
from tokpack.packing.layout import Grid, Layout, has_boundaries
from tokpack.training.batches import (
    Rows,
    batch_width,
    column_names,
    padded,
    padded_positions,
    read_rows,
    section_names,
)
from tokpack.training.diffusion.attention import block_spans, dense_mask, full_spans
from tokpack.training.diffusion.blocks import (
    check_block_size,
    find_blocks,
    find_targets,
    grid_blocks,
    is_on_grid,
)
from tokpack.training.diffusion.eos_fill import (
    Filled,
    fill,
    find_answers,
    grid_starts,
    refuse_ignored_labels,
)
from tokpack.training.diffusion.noise import generator, stratified
from tokpack.training.diffusion.sections import PLAIN, read_sections, section_numbers
from tokpack.training.model_inputs import Batch
from tokpack.training.trainers import refuse_removed_columns

_warn_once = functools.cache(warn)
_SCAFFOLD_OFF_GRID = 'A scaffold has blocks of its own, so leave out grid="position".'


@dataclass
class DiffusionCollator:
    """Turns stored rows into a noised batch for a model and `diffusion_loss`.

    The batch has `input_ids`, `position_ids` and `attention_mask` for the model, and `labels`, `t` and
    `loss_weights` for the loss. In `block` mode the model reads each row twice, noised and then clean.
    Prompts, padding and a scaffold are never noised. With a `seed`, the noise depends only on it, on
    `epoch`, which you may set between epochs, and on the batch's rows. `eos_fill=N` repeats each answer's
    end token until the answer is a multiple of N long, and `pad_to` makes every batch that long.
    With `grid="position"`, blocks and that multiple are counted from each document's start.

    >>> import tokpack
    >>> collate = tokpack.DiffusionCollator(9, "block", block_size=2, t_range=(1, 1), return_tensors="np")
    >>> batch = collate([{"input_ids": [5, 6, 7], "labels": [-100, 6, 7], "seq_lengths": [3]}])
    >>> batch["input_ids"].tolist(), batch["labels"].tolist(), batch["loss_weights"].tolist()
    ([[5, 9, 9, 5, 6, 7]], [[-100, 6, 7]], [[0.0, 0.5, 0.5]])
    >>> batch["attention_mask"][0, 0, 1].astype(int).tolist()  # Its own block, and the clean prompt.
    [0, 1, 1, 1, 0, 0]
    """

    mask_id: int
    mode: Literal["full", "block"] = "full"
    _: KW_ONLY
    block_size: int | None = None
    sections: Any = None
    t_range: tuple[float, float] = (0.001, 1.0)
    clean_attention: Literal["block", "causal"] = "block"
    attention: Literal["dense", "additive", "flex", "none"] = "dense"
    seed: int | None = None
    epoch: int = 0
    pad_id: int = 0
    eos_id: int | None = None
    return_tensors: Literal["pt", "np"] = "pt"
    eos_fill: int | None = None
    pad_to: int | None = None
    grid: Grid = "answer"

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(DiffusionCollator).items():
            if get_origin(kind) is Literal:
                check_choice(name, getattr(self, name), kind)
        for name in ("mask_id", "pad_id", "epoch"):
            setattr(self, name, number(name, getattr(self, name), int, 0))
        for name, least in (("block_size", 1), ("seed", 0), ("eos_id", 0)):
            if getattr(self, name) is not None:
                setattr(self, name, number(name, getattr(self, name), int, least))
        for name in ("eos_fill", "pad_to"):
            if getattr(self, name) is not None:
                setattr(self, name, number(name, getattr(self, name), int, 1, SEQ_LEN))
        self._has_warned_of_fill = self._has_warned_of_sections = False
        self.t_range = _checked_range(self.t_range)
        for name in ("block_size", "sections", "clean_attention", "grid"):
            is_set = getattr(self, name) not in (getattr(DiffusionCollator, name), {})
            if self.mode == "full" and is_set:
                raise TokpackError(
                    f'{name} has no effect in "full" mode. Set mode="block", or leave it out.'
                )
        if self.attention == "flex" and self.return_tensors == "np":
            raise TokpackError('A flex mask is made of torch tensors. Set return_tensors="pt".')
        if self.sections is not None:
            self.sections = read_sections(self.sections)
        if self.grid == "position" and self.sections:
            raise TokpackError(_SCAFFOLD_OFF_GRID)

    def __call__(self, rows: Rows) -> dict[str, Any]:
        names = column_names(rows)
        if "seq_lengths" not in names:  # Trainer removes the others along with it.
            needed = [] if "position_ids" in names else ["seq_lengths"]
            needed += ["scaffold_mask", *["block_idx"] * (self.mode == "block")]
            refuse_removed_columns([name for name in needed if name not in names])
        if not (has_boundaries(names, self.eos_id) or "attention_mask" in names):
            _warn_once(
                "These rows have no seq_lengths, so each counts as one document with no padding. "
                "If Trainer removed that column, give it remove_unused_columns=False."
            )
        layout, columns = read_rows(rows, self.eos_id, ["scaffold_mask", "block_idx"])
        if not len(layout.is_real):
            raise TokpackError("Every row of the batch is empty. Filter out rows with no tokens.")
        stored = columns.get("block_idx")
        is_frozen = columns["scaffold_mask"] != 0 if "scaffold_mask" in columns else None

        targets = find_targets(layout, has_positions="position_ids" in names)
        is_noisable = targets != IGNORED if is_frozen is None else (targets != IGNORED) & ~is_frozen
        self._refuse_mask_id(layout, is_noisable)
        self._check_blocks(layout, stored, is_frozen)
        is_added: np.ndarray | bool = False
        if filled := self._filled(layout, is_noisable, is_frozen):
            layout, is_added = filled.layout, filled.is_added
            targets, is_noisable = targets[filled.sources], is_noisable[filled.sources]
            stored = None if stored is None else stored[filled.sources]
        starts = layout.run_starts()
        if self.grid == "position":
            starts = grid_blocks(layout, stored, self.block_size)
        elif self.mode == "block":
            starts = find_blocks(layout, targets != IGNORED, stored, self.block_size, is_added)

        random = generator(self.seed, number("epoch", self.epoch, int, 0), layout.ids)
        sections = self._block_sections(rows, layout, starts, stored)
        levels, weights = self._draw(random, sections, np.logical_or.reduceat(is_noisable, starts))
        weights /= max(np.count_nonzero(is_noisable), 1)
        sizes = np.diff(starts, append=len(targets))
        t = np.repeat(levels, sizes) * is_noisable
        is_masked = random.random(len(t), np.float32) < t

        lengths = layout.ids.lengths
        subject = "With eos_fill, row {} of the batch" if filled else "Row {} of the batch"
        width = batch_width(lengths, self.pad_to, subject)

        def pad(values: np.ndarray, padding: Any) -> np.ndarray:
            return padded(values, lengths, width, padding)

        clean = pad(layout.ids.values.astype(np.int64), self.pad_id)
        ids = np.where(pad(is_masked, False), self.mask_id, clean)
        positions = padded_positions(layout.position_ids(), lengths, width)
        if self.mode == "block":
            ids, positions = np.hstack([ids, clean]), np.hstack([positions, positions])
        batch = {
            "input_ids": ids,
            "position_ids": positions,
            "labels": pad(np.where(is_masked, targets, IGNORED), IGNORED),
            "t": pad(t, 0),
            "loss_weights": pad(np.repeat(weights, sizes) * is_masked, 0),
        }
        if self.attention != "none":
            batch["attention_mask"] = self._attention_mask(layout, width, starts)
        return batch if self.return_tensors == "np" else Batch.from_arrays(batch)

    def _refuse_mask_id(self, layout: Layout, is_noisable: np.ndarray) -> None:
        if (is_mask_id := is_noisable & (layout.ids.values == self.mask_id)).any():
            row = layout.ids.offsets.searchsorted(is_mask_id.argmax(), "right") - 1
            raise TokpackError(
                f"Row {row} of the batch already holds the mask id {self.mask_id}, at position "
                f"{is_mask_id.argmax() - layout.ids.offsets[row]:,}. Use an id that no text has: build "
                'with add_tokens=["<mask>"] and special_tokens="text", and get its id from '
                "tokpack.token_id. For chats, add a token whose text none of them holds."
            )

    def _check_blocks(
        self, layout: Layout, stored: np.ndarray | None, is_frozen: np.ndarray | None
    ) -> None:
        if self.mode == "block" and stored is None and self.block_size is None:
            raise TokpackError(
                '"block" mode needs blocks, and these rows have no block_idx. Set block_size, or build '
                "them with Blocks or a schema and give Trainer remove_unused_columns=False."
            )
        if self.grid == "position" and is_frozen is not None:
            raise TokpackError(_SCAFFOLD_OFF_GRID)
        if stored is None:
            return
        if self.grid == "position" and not is_on_grid(layout, stored, self.block_size):
            raise TokpackError(
                "These rows have stored blocks that are not those of position // block_size. Make them "
                'with Blocks(block_size, grid="position"), or remove the column block_idx.'
            )
        if self.grid == "answer" and self.block_size is not None:
            check_block_size(layout, stored, is_frozen, self.block_size)
        is_grid_known = self.grid == "position" and self.block_size is not None
        is_filled = self.mode == "block" and (self.eos_fill or 1) > 1 and layout.labels is not None
        # Added tokens move every later edge of the grid, which stored blocks do not tell.
        moves_grid = is_filled and not is_grid_known and is_on_grid(layout, stored, None)
        if moves_grid and len(find_answers(layout)[0]):
            raise TokpackError(
                'These rows have blocks of grid="position". To fill their answers with eos_fill, give '
                "the collator that grid and their block_size."
            )

    def _filled(
        self, layout: Layout, is_noisable: np.ndarray, is_frozen: np.ndarray | None
    ) -> Filled | None:
        has_scaffold = is_frozen is not None and is_frozen.any()
        is_silent = self.eos_fill is None and (has_scaffold or self._has_warned_of_fill)
        if self.eos_fill == 1 or is_silent or layout.labels is None:
            return None
        starts, stops = find_answers(layout)
        if self.eos_fill is None:
            if len(starts):
                self._warn_of_fill(
                    "Each answer ends at its last masked position, so a model that samples on a fixed "
                    "canvas will not learn to stop. Set eos_fill to the canvas's length, or in "
                    '"block" mode to the block size. Set eos_fill=1 if you mean to train without it.'
                )
            return None
        end_ids, has_end = layout.ids.values[stops - 1], is_noisable[stops - 1]
        refuse_ignored_labels(layout, stops, self.eos_id)
        if self.eos_id is not None:
            has_end &= end_ids == self.eos_id
            if len(end_ids) and self.eos_id not in end_ids:
                self._warn_of_fill(
                    f"No answer of this batch ends in eos_id={self.eos_id}, so eos_fill adds nothing. "
                    f"The first ends in {end_ids[0]}. Unless all were cut short, set eos_id to the "
                    "token that ends a turn."
                )
        elif (end_ids != end_ids[:1]).any():
            self._warn_of_fill(
                "The answers end in different tokens, and eos_fill repeats the last of each. If some "
                "were cut short, set eos_id, so that only those that end in it are filled."
            )
        stops = stops[has_end]
        starts = grid_starts(layout, stops) if self.grid == "position" else starts[has_end]
        return fill(layout, starts, stops, self.eos_fill, self.pad_id)

    def _warn_of_fill(self, message: str) -> None:
        if not self._has_warned_of_fill:
            warn(message)
        self._has_warned_of_fill = True

    def _block_sections(
        self, rows: Rows, layout: Layout, starts: np.ndarray, stored: np.ndarray | None
    ) -> np.ndarray:
        """Each block's index in `sections`, or -1."""
        is_ignored = self.sections is None and "block_section" in rows[0]
        if is_ignored and not self._has_warned_of_sections:
            self._has_warned_of_sections = True
            warn(
                "These rows have a scaffold's sections, and the collator has none, so any schema's "
                "loss_weight and noise are not used. Give it the schema or its folder as sections, in "
                '"block" mode, or sections={} to train all alike.'
            )
        if not self.sections:
            return np.full(len(starts), -1)
        names = section_names(rows)
        assert stored is not None  # `section_names` requires block_idx.
        owners = layout.ids.offsets.searchsorted(starts, "right") - 1
        return section_numbers(self.sections, names, owners, stored[starts])

    def _draw(
        self, random: np.random.Generator, sections: np.ndarray, is_noisable: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each block's level, and its section's weight over that level."""
        levels, weights = np.zeros((2, len(sections)), np.float32)
        low, high = self.t_range
        for index, settings in enumerate([PLAIN, *(self.sections or {}).values()], start=-1):
            blocks = np.flatnonzero(is_noisable & (sections == index))
            levels[blocks] = low + (high - low) * stratified(random, len(blocks), settings["noise"])
            weights[blocks] = settings["loss_weight"] / levels[blocks]
        return levels, weights

    def _attention_mask(self, layout: Layout, width: int, block_starts: np.ndarray) -> Any:
        if self.mode == "full":
            spans = full_spans(layout, width)
        else:
            spans = block_spans(layout, width, block_starts, self.clean_attention == "causal")
        if self.attention == "dense":
            return dense_mask(spans, False, True)
        if self.attention == "additive":
            return dense_mask(spans, np.float32(-np.inf), np.float32(0))
        from tokpack.training.diffusion.flex import flex_mask

        return flex_mask(spans)


def _checked_range(given: Any) -> tuple[float, float]:
    if isinstance(given, tuple | list) and len(given) == 2:
        low, high = (number("t_range", end, float, None) for end in given)
        if 1e-6 <= low <= high <= 1:
            return low, high
    raise TokpackError(
        f"t_range must be (low, high) with 0.000001 <= low <= high <= 1, not {shorten(given)}. "
        "A token weighs 1 / t, so low cannot be 0."
    )
