"""How the first release was pinned: python -m pins.write FOLDER [--checkpoints]"""

import json
import os
import sys
import tempfile
from itertools import islice
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers
import transformers

import tokpack

from pins import pinned
from pins.declared import declared_options, help_text

WORDS = [
    "the",
    "a",
    "of",
    "row",
    "token",
    "naïve",
    "42",
    "3.5",
    "ledger,",
    "unit.",
    "Zürich",
    "你好",
    "pack\n",
    "shard's",
    "and\tto",
]
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def write_json(path, value):
    """An entry a line."""
    lines = [f"{json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_input(pins):
    draws = pinned.draws(0)

    def text(most):
        return " ".join(WORDS[next(draws) % len(WORDS)] for _ in range(next(draws) % most))

    def chat(number, answers):
        turns = [[("user", text(12)), ("assistant", answer)] for answer in answers]
        return {"id": number, "messages": [{"role": r, "content": c} for t in turns for r, c in t]}

    def invoice(number):
        vendor = {"name": text(3), "address": {"city": "the", "country": "a"}}
        lines = [{"item": "row", "quantity": number, "price": 2.5}] * (number % 3)
        return {"vendor": vendor, "lines": lines, "total": 7, "paid": True, "notes": text(9)}

    texts = [{"text": text(40), "score": number % 10} for number in range(110)]
    files = {
        "texts": texts,
        "chats": [chat(n, [text(20) + "." for _ in range(1 + n % 3)]) for n in range(30)],
        "answers": [chat(n, [json.dumps(invoice(n))]) for n in range(8)],
    }
    (pins / "input").mkdir(parents=True)
    for name, records in files.items():
        (pins / f"input/{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    pq.write_table(pa.Table.from_pylist(texts), pins / "input/texts.parquet", row_group_size=40)

    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<|end|>", "<|turn|>"]
    backend.train_from_iterator([t["text"] for t in texts], 300, special_tokens=special)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer,
        bos_token="<|turn|>",
        eos_token="<|end|>",
        chat_template=TEMPLATE,
    ).save_pretrained(pins / "tokenizer")


def write_results(pins):
    # Git keeps no times, so the tests give the input this one too.
    os.utime(pins / "input/texts.jsonl", (1, 1))
    pinned.vocabulary(pins).save(pins / "vocab")
    kept = {
        "packed_text": pins / "parquet",
        "packed_text megatron": pins / "megatron",
        "packed_text nanogpt": pins / "nanogpt",
    }
    results = {
        name: pinned.result_of(name, options(), kept.get(name, name))
        for name, options in pinned.recipes(pins).items()
    }
    write_json(pins / "rows.json", results)
    write_json(pins / "orders.json", pinned.orders())
    write_public(pins, pinned.COMMANDS)


def write_public(pins, commands):
    options = pinned.public_options(declared_options())
    write_json(
        pins / "public.json",
        {f"name {name}": value for name, value in pinned.public_names().items()}
        | {f"options {name}": value for name, value in options.items()}
        | {f"flags {command}": pinned.public_flags(help_text(command)) for command in commands},
    )


def write_checkpoints(pins, streams, short):
    """The streams named in `short` have too few rows for the last checkpoint."""
    checkpoints = {}
    for name, make in streams.items():
        for stop in (0, 21) if name in short else (0, 21, 140):
            stream = make()
            rows = iter(stream)
            assert len(list(islice(rows, stop))) == stop
            state = stream.state_dict()
            checkpoints[f"{name}, row {stop}"] = {
                "state": state,
                "rest": pinned.next_rows(rows),
            }
    write_json(pins / f"checkpoints-{datasets.__version__.partition('.')[0]}.json", checkpoints)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    print(f"Pinning {Path(tokpack.__file__).parent}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if "--checkpoints" not in sys.argv:
            write_input(folder)
            write_results(folder)
        write_checkpoints(folder, pinned.streams(folder), ["stream"])
