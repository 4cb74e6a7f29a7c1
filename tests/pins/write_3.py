"""How the third release was pinned: python -m pins.write_3 [--checkpoints]"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import tokpack

from pins import pinned, pinned_2, pinned_3
from pins.write import write_checkpoints, write_json, write_public
from pins.write_2 import write_batches

PINS = Path(__file__).resolve().parent / "release-3"


def write_decontaminated():
    """Today's rule skips more, so only a stage that follows it needs this folder."""
    files, questions = [pinned_2.TEXTS, pinned_3.QUOTING], "release-3/input/questions.jsonl"
    options = {"tokenizer": pinned_2.TOKENIZER, "seq_len": 32, "max_tokens": 90, "workers": 1}
    out = "release-3/decontaminated"
    tokpack.build("packed_text", files, decontaminate=questions, out=out, **options)
    shutil.copytree(out, PINS.parent / out)


def write_results():
    """A stored folder is built where it is stored, so its paths lead to the input and earlier stages."""
    places = {name: f"release-3/{folder}" for folder, name in pinned_3.FOLDERS.items()}
    results = {
        name: pinned.result_of(name, options(), places.get(name, f"built/{name}"))
        for name, options in pinned_3.recipes().items()
    }
    for place in places.values():
        shutil.copytree(place, PINS.parent / place)
    write_json(PINS / "rows.json", results)
    write_json(PINS / "loader-orders.json", pinned_3.loader_orders())
    write_json(PINS / "loader-states.json", pinned_3.loader_states())
    write_batches(PINS, pinned_3.collators())
    write_public(PINS, pinned_3.COMMANDS)


if __name__ == "__main__":
    print(f"Pinning {Path(tokpack.__file__).resolve().parent}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        pinned_2.copy_pins()
        if "--checkpoints" not in sys.argv:
            write_results()
            write_decontaminated()
        write_checkpoints(PINS, pinned_3.streams(), ["streaming a stage"])
