"""Small inputs for `select_vocab`, and a plain loop that chooses as it should."""

import json
from collections import Counter
from pathlib import Path

import datasets
import numpy as np

from support import flat, words

SPECIAL = {97, 98, 99}
PAIRS = {"method": "input_aware", "input_column": "article", "output_column": "summary"}


def plain_choice(outputs, inputs, size, required=SPECIAL, tolerance=None, full=100):
    written, read = Counter(flat(outputs)), Counter(flat(inputs))
    by_frequency = sorted(set(written) - required, key=lambda i: (-written[i], i))
    slots = size - len(required)
    if tolerance is None:
        kept = required | set(by_frequency[:slots])
    else:
        core = [i for i in by_frequency if read[i]] + [i for i in by_frequency if not read[i]]
        kept = required | set(core[: slots - slots // 10])
        limit = len(kept) + slots // 10
        for center in [i for i in by_frequency if i in kept]:
            for i in range(center - tolerance, center + tolerance + 1):
                if 0 <= i < full and len(kept) < limit:
                    kept.add(i)
    for i in sorted(range(full), key=lambda i: (-written[i], -read[i], i)):
        if len(kept) < size:
            kept.add(i)
    return sorted(kept)


def texts(id_lists):
    return datasets.Dataset.from_dict({"text": [words(ids) for ids in id_lists]})


def zipf_documents(count):
    rng = np.random.default_rng(0)
    return [(rng.zipf(1.5, rng.integers(1, 9)) * 7 % 97).tolist() for _ in range(count)]


def write_config(folder, config, **generation):
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config))
    if generation:
        Path(folder, "generation_config.json").write_text(json.dumps(generation))
    return folder
