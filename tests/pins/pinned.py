"""The recipes, streams and public names that are pinned, in terms that every release understands."""

import functools
import hashlib
import importlib
import inspect
import json
import re
from itertools import islice
from pathlib import Path
from typing import get_args

import datasets
import pyarrow.parquet as pq

import tokpack
from tokpack.processors import Blocks, Positions, ReduceVocab, Scaffold

ADDED = ["|<MASK>|", "<|NULL|>"]
MODULES = {
    "tokpack.builders.openwebtext": ["OpenWebText"],
    "tokpack.builders.packed_chat": ["PackedChat"],
    "tokpack.builders.packed_text": ["PackedText"],
    "tokpack.cli": ["main"],
    **dict.fromkeys(["tokpack", "tokpack.builders", "tokpack.builders.synthetic"]),
    **dict.fromkeys(f"tokpack.processors{end}" for end in ("", ".scaffold", ".vocab")),
    "tokpack.processors.blocks": ["Blocks"],
    "tokpack.processors.positions": ["Positions"],
}
BUILDERS = ["openwebtext", "packed_text", "packed_chat", "synthetic"]
COMMANDS = [*(f"build {name}" for name in BUILDERS), "export", "inspect", "push", "verify", "vocab"]


def draws(seed):
    """The same numbers in any version of any library."""
    while True:
        seed = (seed * 6364136223846793005 + 1442695040888963407) % 2**64
        yield seed >> 33


def hash_of(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def recipes(pins):
    """By name, a function that gives a builder and its options."""
    tokenizer, read = str(pins / "tokenizer"), pins / "input"
    text = {"data_files": str(read / "texts.jsonl"), "tokenizer": tokenizer, "unit_bytes": 6000}
    rows = text | {"seq_len": 32}
    chat = text | {"data_files": str(read / "chats.jsonl"), "seq_len": 128, "overflow": "drop"}
    answers = chat | {"data_files": str(read / "answers.jsonl"), "seq_len": 1024}
    answers |= {"add_tokens": ADDED}
    owt = rows | {"window_docs": 7, "validation_docs": 9}
    best_fit = rows | {"packing": "best_fit"}
    plain = {
        "openwebtext": owt,
        "openwebtext gpt2": owt | {"tokenizer": "openai-community/gpt2", "map_shards": 3},
        "openwebtext padded": owt | {"short_rows": "pad"},
        "openwebtext bare": owt | {"frame": False, "doc_eos": False},
        "packed_text": rows,
        "packed_text gpt2": rows | {"tokenizer": "openai-community/gpt2"},
        "packed_text from parquet": rows | {"data_files": str(read / "texts.parquet")},
        "packed_text filtered": rows | {"filters": ["score>=4"], "max_docs": 70, "doc_bos": True},
        "packed_text kept": rows | {"short_rows": "keep"},
        "packed_text dropped": rows | {"short_rows": "drop"},
        "packed_text best fit": best_fit,
        "packed_text best fit truncated": best_fit | {"overflow": "truncate"},
        "packed_text best fit dropped": best_fit | {"overflow": "drop", "short_rows": "keep"},
        "packed_text unpacked": rows | {"packing": "none"},
        "packed_text megatron": text | {"format": "megatron", "validation_docs": 9},
        "packed_text nanogpt": text | {"format": "nanogpt", "validation_docs": 9},
        "packed_text positions": rows | {"processors": [Positions()]},
        "packed_text blocks": best_fit | {"processors": [Blocks(4)]},
        "openwebtext positions and blocks": owt | {"processors": [Positions(0), Blocks(4)]},
        "packed_chat": chat,
        "packed_chat smollm2": chat | {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "packed_chat aligned": chat | {"align": 8, "short_rows": "pad", "overflow": "truncate"},
        "packed_chat unpacked": chat | {"packing": "none", "seq_len": None, "keep_columns": ["id"]},
        "packed_chat blocks": chat | {"processors": [Positions(), Blocks(4)]},
        "packed_chat schema": answers | {"schema": "invoice", "block_size": 8},
        "synthetic": {},
        "synthetic long": {"num_rows": 300, "seq_len": 1000, "vocab_size": 70_000, "seed": 5},
    }

    def reduced():
        steps = [Positions(), ReduceVocab(pins / "vocab", missing="unk", unk_id=1)]
        return rows | {"processors": steps}

    def scaffolded():
        return answers | {"processors": [Scaffold(tokenizer, block_size=4, add_tokens=ADDED)]}

    def many_windows():
        # Enough documents for two of best fit's windows, with many rows that are equally good.
        lengths = draws(1)
        records = [{"text": [n % 250] * (1 + next(lengths) % 9)} for n in range(70_000)]
        Path("ids.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return best_fit | {"data_files": "ids.jsonl", "unit_bytes": 2**30, "seq_len": 23}

    return {name: options.copy for name, options in plain.items()} | {
        "packed_text reduced": reduced,
        "packed_chat scaffold": scaffolded,
        "packed_text best fit in many windows": many_windows,
    }


def content_of(folder):
    """Each data file's columns and rows, or for a flat format its bytes."""
    shards = sorted(Path(folder).glob("data/*"))
    flat = sorted([*Path(folder).glob("*.bin"), *Path(folder).glob("*.idx")])
    tables = {path.name: pq.read_table(path) for path in shards}
    return hash_of(
        [
            {
                name: [[str(kind) for kind in t.schema.types], t.to_pydict()]
                for name, t in tables.items()
            },
            {path.name: path.read_bytes().hex() for path in flat},
        ]
    )


def result_of(name, options, out):
    provenance = tokpack.build(name.split()[0], out=out, workers=1, **options)
    ledgers = {split: entry["ledger"] for split, entry in provenance["splits"].items()}
    return {"rows": content_of(out), "fingerprint": provenance["fingerprint"], "ledgers": ledgers}


@functools.cache
def long_rows():
    return datasets.Dataset.from_dict({"input_ids": [[i] * 2048 for i in range(2600)]})


def numbered():
    """Rows so long that a shard has several row groups, and so many that a part has several tables."""
    if not Path("numbered").exists():
        tokpack.export(long_rows(), out="numbered", unit_bytes=9_000_000, workers=1)
    return "numbered"


def orders():
    found = {}
    for settings in ({}, {"seed": 7, "epoch": 2}, {"rank": 2, "world_size": 3}, {"seed": None}):
        rows = tokpack.stream(numbered(), **settings).with_format("numpy")
        found[str(settings)] = hash_of([b["input_ids"][:, 0].tolist() for b in rows.iter(100)])
    return found


def streams(pins):
    options = recipes(pins)["packed_text"]() | {"split": "train", "streaming": True}
    synthetic = {"num_rows": 400, "seq_len": 1000, "split": "train", "streaming": True}
    return {
        "stream": lambda: tokpack.stream(pins / "parquet", seed=3, rank=1, world_size=2),
        "stream of long rows": lambda: tokpack.stream(numbered()),
        "streaming": lambda: tokpack.load_dataset("packed_text", **options),
        "streaming synthetic": lambda: tokpack.load_dataset("synthetic", **synthetic),
    }


def next_rows(rows):
    return hash_of(list(islice(rows, 200)))


def vocabulary(pins):
    source = str(pins / "input/texts.jsonl")
    return tokpack.select_vocab(source, size=280, tokenizer=str(pins / "tokenizer"), lossless=True)


def _arguments(function):
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def public_names():
    """Each public name, and each public member that tokpack gives a class, with its arguments."""
    found = {}
    for module_name, names in MODULES.items():
        module = importlib.import_module(module_name)
        for name in names or module.__all__:
            value = getattr(module, name)
            found[f"{module_name}.{name}"] = _arguments(value)
            is_builder = inspect.isclass(value) and issubclass(value, datasets.DatasetBuilder)
            if not inspect.isclass(value) or issubclass(value, Exception):
                continue
            for member in ["documents"] if is_builder else dir(value):
                if member[0] != "_" and module_name.count(".") < 2:
                    item = getattr(value, member)
                    found[f"{module_name}.{name}.{member}"] = callable(item) and _arguments(item)
    return found


def public_options(declared):
    """`declared` gives the options of each builder and function that takes keywords."""

    def choices(kind):
        if isinstance(kind, str):
            return [kind]
        return [choice for inner in get_args(kind) for choice in choices(inner)]

    return {
        taker: {name: [repr(o.default), choices(o.annotation)] for name, o in options.items()}
        for taker, options in declared.items()
    }


def public_flags(help_text):
    spellings = re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)", help_text, re.MULTILINE)
    return sorted(flag for spelling in spellings for flag in spelling.split(", "))
