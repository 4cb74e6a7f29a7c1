"""Helpers that tests share."""

import contextlib
import functools
import io
import json
import logging
import os
import runpy
import subprocess
import sys
from itertools import chain
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

ROOT = Path(__file__).parent.parent
GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS = 98, 99
# For the tokenizer of numbers. An answer starts with 91, and any other turn with 90.
PLAIN_TEMPLATE = "{% for m in messages %}{{ 91 if m.role == 'assistant' else 90 }} {{ m.content }} </s> {% endfor %}"
# Runs the command that follows it in a terminal, and prints what that shows.
IN_TERMINAL = [sys.executable, "-c", "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"]


def numbers_tokenizer(template=None, size=100):
    """Words are ids, so a test shows its tokens. `template` is a post-processor's, as "<s> $A"."""
    import tokenizers
    import transformers

    vocab = {str(i): i for i in range(size) if i not in (97, BOS, EOS)}
    vocab |= {"<unk>": 97, "<s>": BOS, "</s>": EOS}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if template:
        roles = [("<s>", BOS), ("</s>", EOS)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            template, special_tokens=roles
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


@functools.cache
def auto_tokenizer(name):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(name)


def words(ids):
    return " ".join(map(str, ids))


def counting_documents(lengths):
    """Documents of consecutive ids, in which a lost or repeated token shows."""
    ids = (i % 96 + 1 for i in range(sum(lengths)))
    return [[next(ids) for _ in range(length)] for length in lengths]


def flat(lists):
    return list(chain.from_iterable(lists))


def prose(count):
    return [f"Document {i} says" + " word" * (i * 7 % 53) + "." for i in range(count)]


def write_jsonl(path, records):
    """A record that is no dict is a value of `text`."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    records = (record if isinstance(record, dict) else {"text": record} for record in records)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_parquet(path, texts, row_group_size=None, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"text": texts, **columns}), path, row_group_size=row_group_size)
    return str(path)


def vectors(name):
    lines = (ROOT / "tests/vectors" / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def folder_rows(folder, split="train"):
    shards = sorted(Path(folder, "data").glob(f"{split}-*"))
    return flat(pq.read_table(shard).to_pylist() for shard in shards)


def folder_files(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def run_python(*arguments, env=None, check=True):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=300
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_cli(*arguments, **settings):
    return run_python("-m", "tokpack", *arguments, **settings)


def call_cli(*arguments):
    """Run a command that succeeds in this process, and return its output, notes and warnings."""
    from tokpack.cli import app
    from tokpack.core.errors import log

    handler, level = logging.StreamHandler(io.StringIO()), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with contextlib.redirect_stdout(handler.stream):
            assert not app([*map(str, arguments)], standalone_mode=False)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return handler.stream.getvalue()


def call_script(path):
    """Run a script in this process, which has its libraries imported, and return what it prints."""
    with mock.patch("sys.argv", [str(path)]), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(path), run_name="__main__")
    return output.getvalue()
