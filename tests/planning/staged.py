"""Stages whose rows are whole documents, so that a test can count what each one drew."""

import json
import shutil
from collections import Counter
from itertools import chain, islice, repeat
from pathlib import Path

from mixing.mixed import pieces

import tokpack

from support import folder_rows

TEMPLATE = "{% for m in messages %}{{ m.role | length }} {{ m.content }} </s> {% endfor %}"
WHOLE = {"packing": "none", "short_rows": "keep", "seq_len": 64}


def documents_in(folder, split="train"):
    return Counter(tuple(ids[:-1]) for ids in pieces(folder_rows(folder, split)))


def stop_after(folder, steps, **settings):
    """Take that many steps of a `Loader`. Return the rows that it gave, and its state through JSON."""
    loader = tokpack.Loader(folder, collate=list, **{"batch_size": 2} | settings)
    rows = [row for batch in islice(chain.from_iterable(repeat(loader)), steps) for row in batch]
    return rows, json.loads(json.dumps(loader.state_dict()))


def without_manifests(folder):
    """Make it a folder as 0.3.0 wrote one."""
    path = Path(folder, "provenance.json")
    provenance = json.loads(path.read_text())
    for key in ("manifest", "earlier_stages", "evaluation_sha256"):
        provenance.pop(key, None)
    provenance["files"] = [file for file in provenance["files"] if "pieces" not in file]
    path.write_text(json.dumps(provenance))
    shutil.rmtree(Path(folder, "_manifest"), ignore_errors=True)
