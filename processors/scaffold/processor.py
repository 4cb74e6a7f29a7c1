"""The `Scaffold` processor, which decodes each answer's tokens and works from byte offsets."""

import copy
import dataclasses
import functools
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tokpack.chat.conversations import Note
from tokpack.core.errors import TokpackError, counted, listing, named, shorten, warn
from tokpack.core.hashing import sha256
from tokpack.core.options import strings
from tokpack.core.ragged import Ragged, offsets_of, paint
from tokpack.formats.built_folder import read_stored, stored_tokenizer
from tokpack.formats.locating import open_dataset
from tokpack.formats.provenance import listed_files, read_provenance, reduced_columns
from tokpack.packing.layout import LAYOUT_COLUMNS, positions_in_runs, read_layout
from tokpack.processors.processor import Context, Processor, require_columns
from tokpack.processors.reduce_vocab import input_reducer
from tokpack.processors.scaffold.normalizer import Normalizer, parse, unpadded
from tokpack.processors.scaffold.options import OnInvalid, ScaffoldOptions, Straddle
from tokpack.processors.scaffold.outline import InvalidAnswer, Outline, Outliner
from tokpack.processors.scaffold.schema import (
    SCHEMA_FILE,
    SETTINGS,
    Schema,
    number_paths,
    stored_settings,
)
from tokpack.processors.scaffold.sections import find_sections
from tokpack.processors.scaffold.template import NoTemplate, make_template
from tokpack.storage.urls import Location
from tokpack.tokenizing.loading import load_tokenizer
from tokpack.tokenizing.token_bytes import adds_space, token_table


def invalid_remedy() -> str:
    return f"Fix it, or set {named('on_invalid', 'blocks')} to give such answers plain blocks."


class Scaffold(Processor):
    """Adds `scaffold_mask`, `block_idx`, `turn_idx` and `block_section` for answers in JSON.

    Each run of labels other than -100 is an answer. Its structure is frozen, and its value tokens form
    blocks of `block_size` that never cross a section, which is a top-level key. A `schema` (a file, a
    dict or a preset's name) gives each value a number of slots, for `normalize` and `template`.
    A setting that is not given is the schema's own, or else 32, "scaffold" and "error".

    >>> import datasets
    >>> from tokpack.processors import Scaffold
    >>> ids = [4895, 64, 1298, 352, 11, 366, 65, 1298, 362, 92]  # {" a ": 1 , " b ": 2 }
    >>> rows = datasets.Dataset.from_dict({"input_ids": [ids], "labels": [ids]})
    >>> row = rows.map(Scaffold("openai-community/gpt2"), batched=True)[0]
    >>> [int(is_frozen) for is_frozen in row["scaffold_mask"]]
    [1, 1, 1, 0, 1, 1, 1, 1, 0, 1]
    >>> row["block_idx"], row["block_section"]
    ([0, 0, 0, 0, 0, 1, 1, 1, 1, 1], ['a', 'b'])
    """

    reads = LAYOUT_COLUMNS

    def __init__(
        self,
        tokenizer: Any,
        schema: Any = None,
        block_size: int | None = None,
        *,
        straddle: Straddle | None = None,
        on_invalid: OnInvalid | None = None,
        slots: Mapping[str, int] | None = None,
        add_tokens: str | Sequence[str] = (),
    ) -> None:
        given = {"block_size": block_size, "straddle": straddle, "on_invalid": on_invalid}
        given = {name: value for name, value in given.items() if value is not None}
        self._warned = set[str]()
        self._options = ScaffoldOptions.from_keywords(given | {"schema": schema, "slots": slots})
        self._schema: Schema | None = self._options.schema and self._options.schema.with_slots(
            self._options.slots or {}
        )
        self._tokenizer = load_tokenizer(tokenizer, add_tokens=strings(add_tokens))
        self._table = token_table(self._tokenizer)
        needed = [self._schema.mask_token, self._schema.fill_token] if self._schema else []
        if missing := [token for token in needed if token not in self._tokenizer.added_ids]:
            raise TokpackError(
                f"The tokenizer {self._tokenizer.name} lacks {listing(missing)}, which the schema "
                f"uses to mask or fill. Set {named('add_tokens', missing)}, and resize the model's "
                "embeddings."
            )

    @classmethod
    def load(
        cls,
        location: Location,
        *,
        config: str | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """The scaffold that made the rows of an output folder, a URL or a Hub dataset."""
        if not isinstance(location, str | os.PathLike):
            raise TokpackError(
                f"Scaffold.load takes a folder's path or name, not {shorten(location)}."
            )
        folder = open_dataset(location, config, revision, token, storage_options)
        if not (settings := stored_settings(provenance := read_provenance(folder))):
            raise TokpackError(
                f"{folder.label} was built with no scaffold. Give a folder that was built with "
                f"{named('schema')}, or make the Scaffold from its tokenizer and schema."
            )
        if not (tokenizer := stored_tokenizer(folder, provenance)):
            raise TokpackError(f"{folder.label} holds no tokenizer. Make the Scaffold from yours.")
        if reduced_columns(provenance):
            warn(
                f"{folder.label} has reduced ids, and a Scaffold has the tokenizer's own. Use "
                "VocabMap.reduce on its template, and VocabMap.restore before decode."
            )
        has_schema = SCHEMA_FILE in listed_files(provenance)
        schema = read_stored(folder, SCHEMA_FILE, json.loads) if has_schema else None
        return cls(tokenizer, schema, **settings)

    @property
    def sections(self) -> dict[str, dict[str, Any]]:
        """For each section of the schema, its `loss_weight`, its Beta `noise` and its `steps`."""
        return self._schema.training() if self._schema else {}

    @property
    def mask_id(self) -> int:
        """The id of the schema's mask token."""
        return self._tokenizer.added_ids[self._needed_schema("mask_id").mask_token]

    def normalize(self, text: str) -> str:
        """An answer with its values stripped, its numbers formatted and its slots filled."""
        if not isinstance(text, str):
            raise TokpackError(f"normalize takes an answer's text, not {type(text).__name__}.")
        try:
            return self._normalize(text, self._warn_once)
        except InvalidAnswer as error:
            raise TokpackError(
                f"The answer {shorten(text, 40)} {error}. {invalid_remedy()}"
            ) from None

    def template(self) -> dict[str, Any]:
        """What a model fills in at inference.

        It has `tokens`, with the mask id in each slot, `scaffold_mask`, `block_idx`, `block_section`
        and `section_ranges`, which run from after each section's key to the next key.
        """
        return copy.deepcopy(self._template)

    def decode(self, tokens: Any) -> dict[str, Any]:
        """The object in a filled template, or in any answer's ids, without its padding."""
        ids = np.asarray(tokens.tolist() if hasattr(tokens, "tolist") else tokens)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TokpackError(f"decode takes the ids of one answer, not {shorten(tokens, 40)}.")
        text = self._text(ids)
        if self._schema and (masks := np.count_nonzero(ids == self.mask_id)):
            raise TokpackError(
                f"The mask token is still in {counted(int(masks), 'slot')}. Fill every slot first."
            )
        text = self._normalizer.without_markers(text) if self._schema else text
        try:
            _, answer, _ = parse(text)
        except InvalidAnswer as error:
            raise TokpackError(
                f"The answer {shorten(text, 40)} {error}. A slot takes any token, so sample again "
                "with some randomness, or train for longer."
            ) from None
        return unpadded(answer, self._schema.root) if self._schema else answer

    def features(self, schema: pa.Schema) -> dict[str, pa.DataType]:
        require_columns(self, schema, "input_ids", "labels")
        return {
            "scaffold_mask": pa.list_(pa.bool_()),
            "block_idx": pa.list_(pa.int32()),
            "turn_idx": pa.list_(pa.int32()),
            "block_section": pa.list_(pa.string()),
        }

    def process(self, rows: pa.Table, counts: Counter[str]) -> dict[str, pa.Array]:
        layout = read_layout(rows)
        is_answer = layout.is_supervised
        firsts, ends = layout.answers()
        ids, edges = layout.ids.values[is_answer], offsets_of(ends - firsts)
        answer_rows = layout.ids.offsets.searchsorted(firsts, "right") - 1
        token_bytes = self._token_bytes(ids)
        texts = Ragged(token_bytes.values, token_bytes.offsets[edges])
        outlines = self._outlines(texts, answer_rows, counts)
        sections = find_sections(
            outlines, token_bytes.offsets, overlap=self._options.straddle == "value"
        )
        counts["merged_values"] += sections.merged_values
        if self._slotted_template is not None:
            counts["answers_off_template"] += sections.count_off_template(
                ids, self._slotted_template
            )

        starts, stops, first_blocks, names = sections.blocks(self._options.block_size)
        row_blocks = first_blocks[answer_rows.searchsorted(np.arange(len(rows) + 1))]
        shifts = np.repeat(firsts - edges[:-1], np.diff(first_blocks))
        numbers = positions_in_runs(row_blocks[:-1], len(starts)).astype(np.int32)
        block_idx = paint(len(is_answer), starts + shifts, stops + shifts, numbers, -1)
        scaffold_mask = np.zeros(len(block_idx), bool)
        scaffold_mask[is_answer] = ~sections.is_value
        scaffold_mask &= block_idx >= 0
        return {
            "scaffold_mask": layout.column(scaffold_mask),
            "block_idx": layout.column(block_idx),
            "turn_idx": layout.column(layout.turn_idx(block_idx)),
            "block_section": pa.ListArray.from_arrays(pa.array(row_blocks, pa.int32()), names),
        }

    def _warning(self, counts: Counter[str]) -> str | None:
        phrases = {
            "invalid_answers": "have no complete JSON object or have prose for numbers, and got plain blocks",
            "answers_with_more_objects": "hold further objects, which are in no block",
            "merged_values": f"values share a token with the structure (see {named('straddle')})",
            "answers_off_template": "lack the template's layout",
        }
        found = "; ".join(f"{n:,} {what}" for name, what in phrases.items() if (n := counts[name]))
        return f"has {counted(counts['answers'], 'answer')}: {found}" if found else None

    def settings(self) -> dict[str, Any]:
        settings = self._plain_settings | {"tokenizer_sha256": self._tokenizer.fingerprint}
        if self._schema is None:
            return settings
        return settings | {
            "schema": self._schema.name,
            "schema_sha256": sha256(self._schema.to_json().encode()),
            "mask_id": self.mask_id,
            "sections": self.sections,
        }

    def __getstate__(self) -> dict[str, Any]:
        """`datasets` hashes the state, so it holds no cache and none of the tokenizer's files."""
        return {
            "tokenizer": dataclasses.replace(self._tokenizer, files={}),
            # As a dict, the order of its keys would not count.
            "schema": self._schema and self._schema.to_json(),
            **self._plain_settings,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Scaffold.__init__(self, **state | {"schema": json.loads(state["schema"] or "null")})

    def check_context(self, context: Context) -> None:
        if input_reducer(context.earlier):
            raise TokpackError(
                "Scaffold reads the tokenizer's own ids, which ReduceVocab has replaced. "
                "Put Scaffold first."
            )
        tokenizer = context.tokenizer
        if tokenizer and tokenizer.definition != self._tokenizer.definition:
            raise TokpackError(
                f"Scaffold has the tokenizer {self._tokenizer.name} ({self._tokenizer.size:,} ids), "
                f"and the builder {tokenizer.name} ({tokenizer.size:,} ids). Give both the same "
                f"tokenizer and {named('add_tokens')}."
            )

    def folder_files(self) -> dict[str, bytes]:
        if self._schema is None:
            return {}
        return {SCHEMA_FILE: self._schema.to_json(**self._plain_settings).encode()}

    @property
    def _plain_settings(self) -> dict[str, Any]:
        return {name: getattr(self._options, name) for name in SETTINGS}

    def _warn_once(self, name: str, problem: str) -> None:
        if problem and name not in self._warned:
            self._warned.add(name)
            warn(f"An answer {problem}. Further cases of {name} are not reported.")

    def _check_rows(self, rows: pa.Table, counts: Counter[str]) -> None:
        """Refuse an answer that has no fill token, and that `normalize` would change.

        One with fill tokens was padded, if perhaps by another tool, and is only counted.
        """
        if not self._schema or not (
            counts["answers_off_template"] or self._slotted_template is None
        ):
            return
        layout = read_layout(rows)
        starts, stops = layout.answers()
        fills = offsets_of(layout.ids.values == self._tokenizer.added_ids[self._schema.fill_token])
        for start, stop in np.stack([starts, stops], 1)[fills[starts] == fills[stops]].tolist():
            text = self._text(layout.ids.values[start:stop])
            with suppress(InvalidAnswer):
                before, answer, after = parse(text)
                given = text[len(before) : len(text) - len(after)]
                normal = self._normalizer.write(answer, self._schema.root, lambda *_: None)
                # A tokenizer may change a text, as one that normalizes Unicode does.
                ids = self._tokenizer.encode([normal], special_text=False).values
                if given not in (normal, self._text(ids).strip()):
                    row = layout.ids.offsets.searchsorted(start, "right") - 1
                    raise TokpackError(
                        f"Row {row} of the batch has the answer {shorten(given, 40)}, which is not padded "
                        "to the schema's slots. Pass each answer through this Scaffold's normalize "
                        f"before you tokenize it, or give packed_chat the {named('schema')}."
                    )

    def _text(self, ids: np.ndarray) -> str:
        return self._token_bytes(ids).values.tobytes().decode(errors="replace")

    def _normalize(self, text: str, note: Note) -> str:
        try:
            return self._normalizer.normalize(text, note)
        except InvalidAnswer:
            if self._options.on_invalid == "error":
                raise
            return self._normalizer.without_markers(text)

    def _token_bytes(self, ids: np.ndarray) -> Ragged:
        if ids.min(initial=0) >= 0 and ids.max(initial=0) < len(self._table):
            token_bytes = self._table.take(ids.astype(np.int32, copy=False))
            is_known = token_bytes.offsets[1:] > token_bytes.offsets[:-1]
            if is_known.all():
                return token_bytes
        else:
            is_known = (ids >= 0) & (ids < len(self._table))
        raise TokpackError(
            f"An answer holds the id {ids[is_known.argmin()]}, which {self._tokenizer.name} "
            f"lacks. Give Scaffold the tokenizer and {named('add_tokens')} that made it."
        )

    def _outlines(self, answers: Ragged, rows: np.ndarray, counts: Counter[str]) -> list[Outline]:
        text, outlines, invalid = answers.values.tobytes(), [], 0
        for index, (start, stop) in enumerate(pairwise(answers.offsets.tolist())):
            try:
                outlines.append(self._outliner.find(text, start, stop))
            except InvalidAnswer as error:
                if self._options.on_invalid == "error":
                    shown = shorten(text[start:stop].decode(errors="replace"), 40)
                    raise TokpackError(
                        f"Row {rows[index]} of the batch has the answer {shown}, which {error}. "
                        f"{invalid_remedy()}"
                    ) from None
                outlines.append(Outline.plain(start, stop))
                invalid += 1
        counts["answers"] += len(outlines)
        counts["invalid_answers"] += invalid
        counts["answers_with_more_objects"] += sum(outline.has_more_objects for outline in outlines)
        return outlines

    def _needed_schema(self, use: str) -> Schema:
        if self._schema is None:
            raise TokpackError(f"{use} needs a schema. Give Scaffold one.")
        return self._schema

    @functools.cached_property
    def _outliner(self) -> Outliner:
        if self._schema is None:
            return Outliner()
        numbers, fill = number_paths(self._schema.root), self._schema.fill_token
        spaced_fill = adds_space(self._tokenizer, after=fill)
        return Outliner(numbers, fill, spaced_fill, self._schema.has_nullable)

    @functools.cached_property
    def _normalizer(self) -> Normalizer:
        schema = self._needed_schema("normalize")
        return Normalizer(schema, self._tokenizer, self._options.block_size)

    @functools.cached_property
    def _template(self) -> dict[str, Any]:
        schema = self._needed_schema("template")
        return make_template(schema, self._tokenizer, self._outliner, self._options.block_size)

    @functools.cached_property
    def _slotted_template(self) -> np.ndarray | None:
        """The template's ids with -1 in each slot, if there is one."""
        if self._schema:
            with suppress(NoTemplate):
                return np.where(self._template["scaffold_mask"], self._template["tokens"], -1)
        return None
