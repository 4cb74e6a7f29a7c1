"""A tiny model, and rows of every shape, for the tests of training."""

import transformers
from hypothesis import strategies as st

from tokpack import Loader

from support import flat

MASK = 99


def tiny_llama(vocab_size=100):
    transformers.set_seed(0)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=vocab_size, initializer_range=0.3, **sizes)
    )


def logits_of(model, batch):
    inputs = {key: batch[key] for key in ("input_ids", "position_ids", "attention_mask")}
    return model(**inputs, use_cache=False).logits


def chat_row(*documents, padding=0):
    """A document is the lengths of its turns: prompt, answer, prompt, and so on. Ids count from 1."""
    is_answer = [
        turn % 2 for turns in documents for turn, size in enumerate(turns) for _ in range(size)
    ]
    ids = [place % 97 + 1 for place in range(len(is_answer))]
    labels = [token if answers else -100 for token, answers in zip(ids, is_answer, strict=True)]
    return {
        "input_ids": ids + [0] * padding,
        # Padding is known by its place, so a label on it must not count.
        "labels": labels + [0] * padding,
        "seq_lengths": [sum(turns) for turns in documents],
    }


def chat_rows(longest_turn=6):
    turns = st.lists(st.integers(0, longest_turn), min_size=1, max_size=4).filter(sum)
    row = st.builds(
        lambda documents, padding: chat_row(*documents, padding=padding),
        st.lists(turns, min_size=1, max_size=3),
        st.integers(0, 3),
    )
    return st.lists(row, min_size=1, max_size=3)


def numbers(rows):
    """Of the rows of a `numbered` folder. A rank's idle row has none."""
    return [int(row["input_ids"][0]) for row in rows if "labels" not in row]


def order_of(folder, **options):
    return flat(Loader(folder, batch_size=50, drop_last=False, collate=numbers, **options))


def ranks(folder, world_size, **options):
    options = {"world_size": world_size, "collate": numbers} | options
    return [Loader(folder, rank=rank, **options) for rank in range(world_size)]
