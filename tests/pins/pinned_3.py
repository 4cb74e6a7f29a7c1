"""What is pinned of the third release: stages, `Loader`, trainers' columns, `eos_fill` and a script.

Paths are from a copy of the pins, which `pinned_2.copy_pins` makes in the current folder.
"""

from itertools import islice

import tokpack
from tokpack.processors import ForTrainer

from pins import pinned, pinned_2
from pins.pinned_2 import CHATS, NOTES, PAIRS, TEXTS, TOKENIZER

# The folders that are stored whole, by their recipes. Later recipes follow them.
FOLDERS = {"main": "packed_text main stage", "anneal": "packed_text after a stored folder"}
MAIN, ANNEAL = (f"release-3/{folder}" for folder in FOLDERS)
QUOTING = "release-3/input/quoting.jsonl"  # It quotes a question plainly, and then in markup.
SCRIPT = "release-3/input/sentences.py"
# A script's fingerprint covers its bytecode, which each version of Python has its own of.
PYTHON = (3, 11)
COMMANDS = [*pinned_2.COMMANDS, "schema"]


def recipes():
    """By name, a function that gives a builder's options. A stage repeats what it would not inherit."""
    text = {"tokenizer": TOKENIZER, "unit_bytes": 6000, "seq_len": 32}
    alone = text | {"data_files": TEXTS}
    web, notes = {"data_files": TEXTS}, {"data_files": NOTES, "text_column": "body"}

    def mix(of_web, of_notes):
        return text | {"mix": {"web": web | of_web, "notes": notes | of_notes}}

    whole, shares = mix({}, {}), mix({"share": 70}, {"share": 30})
    stage = {"dedup": True, "validation_fraction": 0.1}
    stable = {"stable_sample": True, "total_tokens": 2000}
    chat = text | {"seq_len": 128, "overflow": "drop"}
    chats = chat | {"data_files": CHATS}
    with_text = {"chats": CHATS, "web": web | {"builder": "packed_text", "repeats": 0.5}}
    with_chats = {"web": web, "pairs": {"builder": "packed_chat", "data_files": PAIRS}}
    with_chats = text | {"mix": with_chats, "seq_len": 64}

    plain = {
        "packed_text main stage": shares | stage | {"total_tokens": 2000},
        "packed_text after a stored folder": shares | stage | {"total_tokens": 1000, "after": MAIN},
        "packed_text after two stages": whole | stage | {"after": ANNEAL},
        "packed_text after a recipe file": whole | stage | {"after": f"{MAIN}/recipe.yaml"},
        "packed_text after, with repeats": shares | stage | {"after": MAIN, "max_repeats": 2, "seed": 5},
        "packed_text after, with exact repeats": mix({"repeats": 0.5}, {"repeats": 1.5}) | stage | {"after": MAIN},
        "packed_text after, by best fit": whole | stage | {"after": MAIN, "packing": "best_fit"},
        "packed_text stable sample": alone | stable,
        "packed_text stable sample, seed 5": alone | stable | {"seed": 5},
        "packed_text stable sample in order": alone | stable | {"shuffle": False},
        "packed_text stable sample of copies": shares | stable | {"total_tokens": 9000, "max_repeats": 3},
        "packed_text stable dedup": whole | {"stable_sample": True, "dedup": True},
        "packed_text exact repeats": mix({"repeats": 0.3}, {"repeats": 2.5}),
        "packed_text repeats by best fit": alone | {"repeats": 3, "packing": "best_fit"},
        "packed_text by length": mix({"min_tokens": 20}, {"max_tokens": 40}),
        "packed_text validation by a column": alone | {"validation_fraction": 0.3, "validation_by": "score"},
        "packed_text validation per part": whole | {"validation_fraction": 0.2, "validation_per_part": True},
        "packed_text with chats, joined": with_chats | {"packing": "concat"},
        "packed_text with chats, by best fit": with_chats | {"packing": "best_fit"},
        "packed_text for axolotl": alone | {"processors": [ForTrainer("axolotl")]},
        "packed_text for llamafactory": alone | {"processors": [ForTrainer("llamafactory")]},
        "packed_text for nemo": alone | {"processors": [ForTrainer("nemo")]},
        "packed_chat with text": chat | {"mix": with_text},
        "packed_chat stable sample": chats | stable | {"total_tokens": 900},
        "packed_chat repeats": chats | {"repeats": 2.5},
        "packed_chat validation by prompt": chats | {"validation_fraction": 0.3, "validation_by": "prompt"},
        "packed_chat for llamafactory": chats | {"short_rows": "pad", "processors": [ForTrainer("llamafactory")]},
        f"{SCRIPT} with an argument": alone | {"data_files": [TEXTS, TEXTS], "shortest": 9},
    }  # fmt: skip
    return {name: options.copy for name, options in plain.items()}


def streams():
    def streamed(name):
        options = recipes()[name]() | {"split": "train", "streaming": True}
        return lambda: tokpack.load_dataset(name.split()[0], **options)

    return {
        "streaming a stage": streamed("packed_text after two stages"),
        "streaming a script": streamed(f"{SCRIPT} with an argument"),
    }


def loader(location, **settings):
    """Its batches are the ids of their rows."""
    settings = {"batch_size": 3, "rank": 0, "world_size": 1} | settings
    return tokpack.Loader(
        location, collate=lambda rows: [row["input_ids"].tolist() for row in rows], **settings
    )


LOADERS = {
    "alone": {},
    "seed 7, two epochs": {"seed": 7, "epochs": 2},
    "rank 2 of 3": {"rank": 2, "world_size": 3},
    "rank 1 of 2, to the last row": {"rank": 1, "world_size": 2, "drop_last": False},
    "from row 11": {"start_row": 11},
    "in order": {"seed": None},
}


def loader_orders():
    """On rows of many row groups, so that the lanes show."""
    found = {}
    for name, settings in LOADERS.items():
        made = loader(pinned.numbered(), **settings | {"batch_size": 50})
        found[name] = pinned.hash_of([made.row_numbers(step) for step in range(len(made))])
    return found


def loader_states():
    """For each loader of the stored folder, its state after two steps, and the batches around that."""
    found = {}
    for name, settings in LOADERS.items():
        batches = iter(made := loader(MAIN, **settings))
        first, state = pinned.hash_of(list(islice(batches, 2))), made.state_dict()
        found[name] = {"first": first, "state": state, "rest": pinned.hash_of(list(batches))}
    return found


def collators():
    """By name, the first release's recipe whose rows are collated, and the collator."""

    def noisy(**options):
        return tokpack.DiffusionCollator(999, seed=0, return_tensors="np", **options)

    return {
        "eos_fill": ("packed_chat", noisy(eos_fill=16)),
        "eos_fill of whole answers": ("packed_chat aligned", noisy(eos_fill=16, eos_id=0)),
        "eos_fill in blocks": ("packed_chat", noisy(mode="block", block_size=8, eos_fill=8)),
        "eos_fill on text": ("packed_text kept", noisy(eos_fill=16)),
        "noise with pad_to": ("packed_chat", noisy(pad_to=160)),
        "pad_to": ("packed_chat", tokpack.Collator(return_tensors="np", pad_to=160)),
    }
