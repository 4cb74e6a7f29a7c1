"""The inference template: a blank answer, taken through the code that training rows go through."""

from typing import Any

import numpy as np

from tokpack.core.errors import TokpackError, named, shorten
from tokpack.processors.scaffold.normalizer import Normalizer, blank, format_number
from tokpack.processors.scaffold.outline import Outliner
from tokpack.processors.scaffold.schema import Schema, walk
from tokpack.processors.scaffold.sections import find_sections, token_at
from tokpack.tokenizing.token_bytes import adds_space, token_table
from tokpack.tokenizing.tokenizer import Tokenizer


class NoTemplate(TokpackError):
    """No one layout fits all the answers that are within their slots."""


def make_template(
    schema: Schema, tokenizer: Tokenizer, outliner: Outliner, block_size: int
) -> dict[str, Any]:
    def refuse(fault: str, remedy: str = "Training rows are not affected.") -> NoTemplate:
        return NoTemplate(
            f"The tokenizer {tokenizer.name} {fault}, so no template fits every answer. {remedy}"
        )

    def note(name: str, problem: str) -> None:
        if name == "slot_overruns":
            what = problem.removeprefix("has ")
            raise refuse(f"gives a blank answer {what}", f"Raise them with {named('slots')}.")

    for path, node in walk(schema.root):
        if node["kind"] == "numbers" and _slots_vary(tokenizer, node["format"]):
            raise refuse(
                f"merges digits, and the slots of {shorten(path)} vary with its numbers",
                "Use a tokenizer that splits digits; training rows are not affected.",
            )
    if adds_space(tokenizer, after=schema.fill_token):
        raise refuse("puts a space after fill tokens, which a value that fills its slots lacks")

    normalizer = Normalizer(schema, tokenizer, block_size)
    sample = normalizer.write(blank(schema.root), schema.root, note)
    ids = tokenizer.encode([sample], special_text=False).values
    token_bytes = token_table(tokenizer).take(ids)
    text = token_bytes.values.tobytes()
    if text.strip() != sample.encode():
        raise refuse("changes the text of the schema's keys or of JSON's punctuation")
    outline = outliner.find(text)
    sections = find_sections([outline], token_bytes.offsets, overlap=False)
    if sections.merged_values:
        raise refuse("merges bare values or numbers with the punctuation around them")

    starts, stops, _, names = sections.blocks(block_size)
    inside, blocks = slice(starts[0], stops[-1]), np.repeat(np.arange(len(starts)), stops - starts)
    is_slot = sections.is_value[inside]
    after_keys = token_at(token_bytes.offsets, outline.colons) + 1
    ranges = np.stack([after_keys, sections.stops], axis=1) - inside.start
    return {
        "tokens": np.where(is_slot, tokenizer.added_ids[schema.mask_token], ids[inside]).tolist(),
        "scaffold_mask": (~is_slot).tolist(),
        "block_idx": blocks.tolist(),
        "block_section": names.to_pylist(),
        "section_ranges": dict(zip(sections.names, ranges.tolist(), strict=True)),
    }


def _slots_vary(tokenizer: Tokenizer, form: str) -> bool:
    """Try each run of three digits, on both sides of the point."""
    whole_digits = len(format(0, form).partition(".")[0])
    numbers = [
        format_number(f"{sign}{(f'{i:03d}' * 33)[-whole_digits:]}.{i:03d}0", form)
        for i in range(1000)
        for sign in "+-"
    ]
    width = len(numbers[0])  # Rounding up makes a few too wide.
    fitting = [number for number in numbers if len(number) == width]
    return bool(np.ptp(tokenizer.encode(fitting, special_text=False).lengths))
