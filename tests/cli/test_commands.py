"""What all commands share: the version, a quick start, `--json` and the exit status."""

import json
import os
import signal
import tomllib
from pathlib import Path

import datasets
import pytest
from click.testing import CliRunner

from tokpack.cli import COMMANDS, app

from support import ROOT, folder_rows, run_python, write_jsonl

HEAVY = {"numpy", "pyarrow", "datasets", "transformers", "huggingface_hub", "pydantic", "torch"}
LIST_MODULES = """
import sys
from tokpack.cli import main
try:
    main()
finally:
    print(*sys.modules)
"""
WITHOUT_TORCH = """
import runpy, sys
from importlib.machinery import PathFinder

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name.startswith("torch") else super().find_spec(name, *rest)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
"""
NOISY_SCRIPT = """
import tokpack.engines.local
from tokpack.builders import PackedText

tokpack.engines.local._START_METHOD = "spawn"
print("imported")

class Noisy(PackedText):
    def documents(self, path):
        print("reading")
        yield "1 2"
"""


def run(line):
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def modules_after(line):
    return set(run_python("-c", LIST_MODULES, *line.split()).stdout.splitlines()[-1].split())


def test_the_version_is_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert run("--version") == f"tokpack {project['version']}\n"


@pytest.mark.parametrize("line", ["--help", "--version"])
def test_help_imports_nothing_heavy_and_no_command(line):
    modules = modules_after(line)
    assert "click" in modules and modules.isdisjoint({*HEAVY, "rich", "tokpack.cli.flags"})


def test_a_build_imports_no_other_command_and_nothing_that_draws(tiny, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_DISABLE_PROGRESS_BARS", "0")
    write_jsonl("a.jsonl", ["1 2"])
    line = f"build packed_text a.jsonl --tokenizer {tiny} --out"
    run(f"{line} first")  # From now on, the tokenizer is loaded without transformers.
    modules = modules_after(f"{line} out")
    others = {f"tokpack.cli.{name}" for name in ("commands", "vocab")}
    assert "tokpack.cli.build" in modules
    assert modules & {*others, "typer", "pydantic", "rich"} == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_all_that_have_a_result_offer_json(command):
    words = f"{command} synthetic" if COMMANDS[command][0] == "build" else command
    assert command in run("--help") and run(f"{command} -h").startswith(f"Usage: tokpack {command}")
    assert ("--json" in run(f"{words} --help")) == (command != "tokenize")


def test_json_is_all_that_standard_output_holds(tiny):
    write_jsonl("a.jsonl", ["1 2 3", "3"])
    datasets.Dataset.from_dict({"input_ids": [[5, 6]] * 3}).save_to_disk("saved")
    reading = f"a.jsonl --tokenizer {tiny}"
    recipe = f"packed_text {reading} --seq-len 4 --token-cache tokens"

    def result(line):
        return json.loads(run(f"{line} --json"))

    assert run(f"tokenize {recipe}") == ""
    assert result(f"build {recipe} --out out --rank 0 --world-size 1") == {}
    stored = result(f"build {recipe} --out out")
    assert stored == json.loads(Path("out/provenance.json").read_text()) == result("verify out")
    assert result(f"stats {recipe}")["train"]["length_percentiles"]["100"] == 4
    assert result("inspect out") == result("inspect out --html page.html")
    assert result("inspect out")["ledgers"] == {"train": stored["splits"]["train"]["ledger"]}
    assert result("export saved --out exported")["splits"]["train"]["ledger"]["rows"] == 3
    assert result(f"vocab {reading} --size 8 --out map")["size"] == 8
    (entry,) = result("cache --token-cache tokens")
    assert result("cache --token-cache tokens --clear") == {"freed_bytes": entry["bytes"]}


def test_what_a_script_prints_in_any_process_does_not_spoil_the_json(tiny):
    Path("noisy.py").write_text(NOISY_SCRIPT)
    files = [write_jsonl(f"{name}.jsonl", ["1"]) for name in "ab"]
    flags = f"--tokenizer {tiny} --unit-bytes 1 --workers 2 --out out --json".split()
    result = run_python("-m", "tokpack", "build", "noisy.py", *files, *flags)
    assert len(json.loads(result.stdout)["splits"]["train"]["shards"]) == 2
    assert result.stderr.count("imported") > 1 and "reading" in result.stderr


@pytest.mark.parametrize(("encoding", "stroke"), [("utf-8", "─"), ("cp1252", "-")])
def test_the_ledger_is_a_table_in_any_encoding(encoding, stroke):
    shown = CliRunner(encoding).invoke(app, "build synthetic --out out").stdout.splitlines()
    assert shown[1:3] == ["  ledger              train", f" {stroke * 27}"]
    assert "  rows                   10" in shown and "  row_tokens          1,280" in shown


def test_a_flag_before_the_builder_is_a_mistake_of_usage():
    result = CliRunner().invoke(app, "build --out out synthetic")
    assert result.exit_code == 2 and "BUILDER comes before the flags" in result.stderr


def test_ctrl_c_gives_the_status_that_shells_know(monkeypatch):
    monkeypatch.setattr("tokpack.api.building.build", lambda *_: signal.raise_signal(signal.SIGINT))
    assert CliRunner().invoke(app, "build synthetic").exit_code == 130


def test_none_lifts_the_length_even_over_a_recipe_file(tiny):
    write_jsonl("chat.jsonl", [{"prompt": "1 " * 2000, "completion": "2"}])
    Path("chat.yaml").write_text("builder: packed_chat\nseq_len: 8\n")
    flags = f"chat.jsonl --tokenizer {tiny} --chat-template none --packing none --seq-len none"
    for builder, out in (("packed_chat", "plain"), ("chat.yaml", "file")):
        run(f"build {builder} {flags} --out {out}")
        assert folder_rows(out)[0]["input_ids"] == [1] * 2000 + [2, 99]


def test_the_demo_says_nothing_of_torch_where_it_is_missing():
    def errors_of(code):
        program = WITHOUT_TORCH + code
        # With a cache of its own, the tokenizer is loaded by transformers.
        return run_python("-c", program, "demo", env={"HF_ASSETS_CACHE": "assets"}).stderr.lower()

    demo = f"runpy.run_path({os.fspath(ROOT / 'examples/demo.py')!r}, run_name='__main__')"
    assert "torch" in errors_of("import transformers")
    assert "torch" not in errors_of(f"{demo}; import transformers")
