"""What is pinned of the second release: mixes, recipe files, llmc and the collators' batches.

Paths are from a copy of the pins, which `copy_pins` makes in the current folder.
"""

import json
import os
import shutil
from pathlib import Path

import tokpack
from tokpack.processors import Blocks, Positions

from pins import pinned
from support import folder_rows

TOKENIZER = "release-1/tokenizer"
TEXTS, CHATS = "release-1/input/texts.jsonl", "release-1/input/chats.jsonl"
NOTES, PAIRS = "release-2/input/notes.jsonl", "release-2/input/pairs.jsonl"
QUESTIONS = "release-2/input/questions.jsonl"
# The folders that are stored whole, and the recipe files that are stored alone, by their recipes.
FOLDERS = {"mix": "packed_text with everything", "llmc": "packed_text llmc"}
RECIPE_FILES = {
    "plain": "packed_text with processors",
    "sample": "packed_text sample, seed 5",
    "splits": "packed_text splits",
    "own-options": "packed_text parts with their own options",
    "megatron": "packed_text mix as megatron",
    "chat": "packed_chat with everything",
}
BUILDING = [f"{c} {name}" for c in ("build", "stats", "tokenize") for name in pinned.BUILDERS]
COMMANDS = ["", *BUILDING, "cache", "export", "inspect", "push", "reduce-model", "verify", "vocab"]


def copy_pins():
    """Git keeps no times, and a checkpoint knows its input by them, so the copy has fixed ones."""
    for release in Path(__file__).parent.glob("release-*"):
        shutil.copytree(release, release.name)
    for path in Path().glob("release-*/input/*"):
        os.utime(path, (1, 1))


def recipes():
    """By name, a function that gives a builder's options. None repeats a document under best fit."""
    flat = {"tokenizer": TOKENIZER, "unit_bytes": 6000}
    text = flat | {"seq_len": 32}
    alone = text | {"data_files": TEXTS}
    parts = {"web": {"data_files": TEXTS}, "notes": {"data_files": NOTES, "text_column": "body"}}

    def mix(parts=parts, **own):
        return {"mix": {name: part | own.get(name, {}) for name, part in parts.items()}}

    shares = mix(web={"share": 70}, notes={"share": 30})
    # The notes are gone through twice and a part, and the web less than once.
    repeats = mix(web={"share": 0.4}, notes={"share": 0.6, "max_repeats": 4})
    repeats |= {"total_tokens": 7000}
    choosing = {"dedup": True, "validation_fraction": 0.2, "origins": True, "seed": 3}
    splits = mix(
        web={"data_files": {"train": TEXTS, "test": "release-1/input/texts.parquet"}},
        notes={"data_files": {"train": NOTES, "validation": NOTES}},
    )
    held_out = mix(notes={"data_files": {"validation": NOTES}})
    own_options = mix(
        web={"filters": ["score>=4"], "max_docs": 40, "doc_bos": True},
        notes={"doc_eos": False, "special_tokens": "parse"},
    )

    chat = flat | {"seq_len": 128, "overflow": "drop"}
    chats = {"chats": {"data_files": CHATS}, "pairs": {"data_files": PAIRS}}
    chat_shares = mix(chats, chats={"share": 2}, pairs={"share": 1})
    chat_repeats = mix(chats, chats={"share": 1}, pairs={"share": 1})
    chat_repeats |= {"max_repeats": 3.5, "packing": "none"}
    llmc = flat | {"data_files": TEXTS, "format": "llmc", "shard_tokens": 2000}

    plain = {
        "packed_text whole parts": text | mix(),
        "packed_text whole parts in order": text | mix() | {"shuffle": False},
        "packed_text shares": text | shares,
        "packed_text shares in one unit": text | shares | {"unit_bytes": 2**20},
        "packed_text shares of a total": text | shares | {"total_tokens": "3K", "seed": 1},
        "packed_text repeats": text | repeats,
        "packed_text repeats, seed 5": text | repeats | {"seed": 5},
        "packed_text repeats in order": text | repeats | {"shuffle": False},
        "packed_text repeats of one input": alone | {"total_tokens": 13_000, "max_repeats": 3},
        "packed_text sample": alone | {"total_tokens": 2000},
        "packed_text sample, seed 5": alone | {"total_tokens": 2000, "seed": 5},
        "packed_text sample in order": alone | {"total_tokens": 2000, "seed": 5, "shuffle": False},
        "packed_text sample of parts": text | mix() | {"total_tokens": 2000},
        "packed_text shuffled": alone | {"shuffle": True},
        "packed_text shuffled, seed 5": alone | {"shuffle": True, "seed": 5},
        "packed_text dedup": text | parts["notes"] | {"dedup": True},
        "packed_text dedup across parts": text | mix() | {"dedup": True},
        "packed_text dedup across splits": text | held_out | {"dedup": True},
        "packed_text validation fraction": alone | {"validation_fraction": 0.2},
        "packed_text validation docs": text | shares | {"validation_docs": 5},
        "packed_text origins": alone | {"origins": True},
        "packed_text splits": text | splits | {"total_tokens": 3000},
        "packed_text parts with their own options": text | own_options,
        "packed_text with everything": text | repeats | choosing | {"total_tokens": 5000},
        "packed_text mix by best fit": text | shares | choosing | {"packing": "best_fit"},
        "packed_text mix truncated": text | shares | {"packing": "best_fit", "overflow": "truncate"},
        "packed_text mix unpacked": text | shares | {"packing": "none", "overflow": "drop"},
        "packed_text mix as megatron": flat | repeats | {"format": "megatron", "validation_fraction": 0.2},
        "packed_text mix as nanogpt": flat | shares | {"format": "nanogpt"},
        "packed_text mix as llmc": flat | shares | {"format": "llmc", "shard_tokens": 2000},
        "packed_text llmc": llmc | {"validation_docs": 9},
        "packed_text through the cache": alone | {"token_cache": "cache"},
        "packed_text with processors": alone | {"processors": [Positions(), Blocks(4)]},
        "packed_chat whole parts": chat | mix(chats),
        "packed_chat shares": chat | chat_shares,
        "packed_chat shares truncated": chat | chat_shares | {"overflow": "truncate", "align": 8},
        "packed_chat repeats unpacked": chat | chat_repeats,
        "packed_chat repeats unpacked in order": chat | chat_repeats | {"shuffle": False},
        "packed_chat sample, seed 5": chat | chats["chats"] | {"total_tokens": 900, "seed": 5},
        "packed_chat shuffled": chat | chats["chats"] | {"shuffle": True},
        "packed_chat dedup": chat | chats["pairs"] | {"dedup": True},
        "packed_chat validation fraction": chat | mix(chats) | {"validation_fraction": 0.3},
        "packed_chat parts with their own options": chat | mix(chats, chats={"supervise": "last"}, pairs={"supervise": "all"}),
        "packed_chat with everything": chat | chat_shares | choosing,
        "packed_chat through the cache": chat | chats["chats"] | {"token_cache": "cache"},
    }  # fmt: skip

    def wide_ids():
        # Past 65,536 ids, llmc has another header and four bytes a token.
        vocab = {str(number): number for number in range(66_000)}
        model = {"type": "WordLevel", "vocab": vocab, "unk_token": "0"}
        Path("wide.json").write_text(json.dumps({"version": "1.0", "model": model}))
        Path("ids.jsonl").write_text(json.dumps({"text": list(range(65_400, 66_000))}) + "\n")
        return llmc | {"data_files": "ids.jsonl", "tokenizer": "wide.json", "eos_token": "1"}

    return {name: options.copy for name, options in plain.items()} | {
        "packed_text llmc with wide ids": wide_ids
    }


def stats():
    names = ["packed_text with everything", "packed_chat with everything"]
    return {name: tokpack.stats(name.split()[0], workers=1, **recipes()[name]()) for name in names}


def streams():
    def streamed(name):
        options = recipes()[name]() | {"split": "train", "streaming": True}
        return lambda: tokpack.load_dataset(name.split()[0], **options)

    return {
        "stream": lambda: tokpack.stream("release-2/mix", seed=3, epoch=1, rank=1, world_size=2),
        "streaming": streamed("packed_text with processors"),
        "streaming a mix": streamed("packed_text repeats"),
        "streaming a mix of chats": streamed("packed_chat whole parts"),
    }


def collators():
    """By name, the first release's recipe whose rows are collated, and the collator."""
    mask_id, as_arrays = 999, {"return_tensors": "np"}

    def causal(**options):
        return tokpack.Collator(**as_arrays | options)

    def full(**options):
        return tokpack.DiffusionCollator(mask_id, **as_arrays | {"seed": 0} | options)

    def block(**options):
        return full(mode="block", **options)

    return {
        "text": ("packed_text kept", causal()),
        "text by its EOS": ("openwebtext padded", causal(eos_id=0)),
        "chat": ("packed_chat", causal(pad_id=7)),
        "chat flattened": ("packed_chat blocks", causal(flatten=True)),
        "scaffold": ("packed_chat schema", causal(block_section=True)),
        "full noise": ("packed_text kept", full()),
        "full noise, seed 5, epoch 2": ("packed_text kept", full(seed=5, epoch=2)),
        "full noise by EOS": ("openwebtext padded", full(eos_id=0, attention="none")),
        "full noise with positions": ("packed_text positions", full(t_range=(0.2, 0.7))),
        "full noise on chat": ("packed_chat", full(pad_id=7, attention="additive")),
        "block noise": ("packed_text kept", block(block_size=5)),
        "block noise on chat": ("packed_chat", block(block_size=5, clean_attention="causal")),
        "block noise on stored blocks": ("packed_chat blocks", block(seed=5)),
        "block noise on a scaffold": ("packed_chat schema", block(attention="none")),
        "block noise by sections": (
            "packed_chat schema",
            block(sections="invoice", block_size=8, attention="none"),
        ),
    }


def batch_of(name, recipe, collate):
    """A hash of each key of the batch of the first and the last two rows."""
    options = pinned.recipes(Path("release-1"))[recipe]()
    tokpack.build(recipe.split()[0], out=name, workers=1, **options)
    rows = folder_rows(name)
    return {
        key: pinned.hash_of(
            [str(value.dtype), value.tolist()] if hasattr(value, "dtype") else value
        )
        for key, value in collate([rows[0], *rows[-2:]]).items()
    }
