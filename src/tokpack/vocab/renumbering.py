"""Give the token ids in a model's configs their reduced numbers."""

import re
from collections.abc import Mapping
from typing import Any

from tokpack.core.errors import TokpackError, named, warn

_NAMES_TOKENS = re.compile(r"token_(ids?|index)$")
_SUPPRESSED = ("suppress_tokens", "begin_suppress_tokens")


def renumber(config: Any, new_ids: Mapping[int, int], rows: int) -> None:
    """Change a config or a generation config in place. `rows` is the full model's size."""
    for name, value in list(vars(config).items()):
        if hasattr(value, "sub_configs"):
            renumber(value, new_ids, rows)
        elif value is None:
            continue
        elif _NAMES_TOKENS.search(name):
            is_list = isinstance(value, list | tuple)
            ids = [_special(name, i, new_ids, rows) for i in (value if is_list else [value])]
            setattr(
                config, name, ([i for i in ids if i is not None] or None) if is_list else ids[0]
            )
        elif name in _SUPPRESSED:  # A token that is gone needs no suppressing.
            setattr(config, name, [new_ids[i] for i in value if i in new_ids] or None)
        elif name == "bad_words_ids":
            words = [_sequence(name, ids, new_ids) for ids in value]
            setattr(config, name, [ids for ids in words if ids] or None)
        elif name == "sequence_bias":
            given = value.items() if isinstance(value, Mapping) else value
            biased = [[_sequence(name, ids, new_ids), bias] for ids, bias in given]
            setattr(config, name, [entry for entry in biased if entry[0]] or None)


def _special(name: str, token_id: Any, new_ids: Mapping[int, int], rows: int) -> Any:
    if not isinstance(token_id, int) or token_id < 0:
        return token_id
    if token_id in new_ids or token_id >= rows:  # Past the head, it never stood for a token.
        return new_ids.get(token_id)
    if name == "pad_token_id":  # It may be a spare row, which no tokenizer can hold.
        warn(f"The map lacks the model's pad_token_id {token_id}, so the reduced model has none.")
        return None
    raise TokpackError(
        f"The map lacks the model's {name} {token_id}. Choose it again with "
        f"{named('keep', int(token_id))}."
    )


def _sequence(name: str, ids: list[int], new_ids: Mapping[int, int]) -> list[int]:
    if all(i in new_ids for i in ids):
        return [new_ids[i] for i in ids]
    warn(f"The map lacks a token of {list(ids)} in the model's {name}, so that entry is left out.")
    return []
