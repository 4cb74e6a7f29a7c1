"""How the second release was pinned: python -m pins.write_2 [--checkpoints]"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import tokpack

from pins import pinned, pinned_2
from pins.write import WORDS, write_checkpoints, write_json, write_public
from support import write_jsonl

PINS = Path(__file__).resolve().parent / "release-2"


def write_input():
    draws = pinned.draws(2)

    def text(most):
        return " ".join(WORDS[next(draws) % len(WORDS)] for _ in range(1 + next(draws) % most))

    lines = (PINS.parent / pinned_2.TEXTS).read_text().splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    notes = [text(30) for _ in range(32)]
    notes += [*notes[3:6], *texts[10:13], "the <|end|> of a unit."]
    pairs = [{"prompt": text(8), "completion": text(12)} for _ in range(20)]
    write_jsonl(PINS.parent / pinned_2.NOTES, [{"body": note} for note in notes])
    write_jsonl(PINS.parent / pinned_2.PAIRS, pairs + pairs[4:7])
    write_jsonl(PINS.parent / pinned_2.QUESTIONS, [{"question": max(texts[:30], key=len)}])


def write_batches(pins, collators):
    batches = {name: pinned_2.batch_of(name, *collator) for name, collator in collators.items()}
    write_json(pins / "batches.json", batches)


def write_results():
    """Each folder is built two levels down, where it is stored, so its paths lead to the input."""
    results = {
        name: pinned.result_of(name, options(), f"built/{name}")
        for name, options in pinned_2.recipes().items()
    }
    write_json(PINS / "rows.json", results)
    write_json(PINS / "stats.json", pinned_2.stats())
    write_batches(PINS, pinned_2.collators())
    write_public(PINS, pinned_2.COMMANDS)
    (PINS / "recipes").mkdir()
    for file, name in pinned_2.RECIPE_FILES.items():
        shutil.copy(f"built/{name}/recipe.yaml", PINS / f"recipes/{file}.yaml")
    for folder, name in pinned_2.FOLDERS.items():
        shutil.copytree(f"built/{name}", PINS / folder)
    options = {"tokenizer": pinned_2.TOKENIZER, "seq_len": 32, "max_docs": 30, "workers": 1}
    options |= {"decontaminate": pinned_2.QUESTIONS, "out": "built/decontaminated"}
    tokpack.build("packed_text", pinned_2.TEXTS, **options)
    shutil.copytree("built/decontaminated", PINS / "decontaminated")


if __name__ == "__main__":
    print(f"Pinning {Path(tokpack.__file__).resolve().parent}")
    steps = [
        lambda: write_checkpoints(PINS, pinned_2.streams(), ["stream", "streaming a mix of chats"])
    ]
    if "--checkpoints" not in sys.argv:
        write_input()
        steps.insert(0, write_results)
    for step in steps:
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            pinned_2.copy_pins()
            step()
