import json
import os
import shutil
from pathlib import Path

from tokpack.tokenizing.loading import load_tokenizer

from support import GPT2, SMOL, folder_rows, prose, run_python, write_jsonl

# Prints where the backend was loaded, and any fork or change of the environment meanwhile.
WATCHED = """
import atexit, json, sys, threading
import fastokens
from tokpack.cli import main

loads, real = [], fastokens.Tokenizer

class Watched:
    def from_json_str(definition):
        loaded = real.from_json_str(definition)
        loads.append("main" if threading.current_thread() is threading.main_thread() else "early")
        return loaded

def audit(event, arguments):
    if event in ("os.putenv", "os.unsetenv", "os.fork") and preloading():
        loads.append(event)

def preloading():
    return any("_load" in thread.name for thread in threading.enumerate())

fastokens.Tokenizer = Watched
sys.addaudithook(audit)
atexit.register(lambda: print(json.dumps(loads)))
main()
"""


def test_a_command_preloads_the_last_tokenizer_and_uses_it_only_if_it_is_the_right_one():
    write_jsonl("a.jsonl", prose(20))
    assets = {"HF_ASSETS_CACHE": str(Path("assets").absolute())}
    # A cold cache would load transformers and probe the backends.
    for name in (GPT2, SMOL):
        load_tokenizer(name)
    shutil.copytree(
        os.environ["HF_ASSETS_CACHE"] + "/tokpack/tokenizers", "assets/tokpack/tokenizers"
    )

    def build(tokenizer, out):
        Path("recipe.yaml").write_text(f"builder: packed_text\ntokenizer: {tokenizer}\n")
        words = ["build", "recipe.yaml", "a.jsonl", "--out", out]
        printed = run_python("-c", WATCHED, *words, env=assets).stdout
        return json.loads(printed.splitlines()[-1])

    assert build(GPT2, "first") == ["main"]
    assert build(GPT2, "second") == ["early"]
    assert build(SMOL, "other") == ["early", "main"]
    (guess,) = Path("assets/tokpack/preload").iterdir()
    guess.write_bytes(guess.read_bytes()[:1000] + b"\xff")
    assert build(SMOL, "after damage") == ["main"]
    assert folder_rows("first") == folder_rows("second") != folder_rows("other")
    assert folder_rows("other") == folder_rows("after damage")
