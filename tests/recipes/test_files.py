"""Recipe files, and the one that every folder gets."""

import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import datasets
import pytest
from click.testing import CliRunner
from mixing.mixed import write_part

import tokpack
from tokpack import TokpackError
from tokpack.cli import app
from tokpack.processors import Blocks, Positions

from support import SMOL, folder_files, folder_rows, numbers_tokenizer, write_jsonl, write_parquet

PRETRAIN = f"""
builder: packed_text
tokenizer: {SMOL}
seq_len: 256
total_tokens: 30K
unit_bytes: 4e4
dedup: true
decontaminate: evals/*.jsonl
validation_fraction: 1e-1
mix:
  web:  {{data_files: web/*.parquet, share: 70, filters: ["score>=3"]}}
  code: {{data_files: code, text_column: content, share: 25}}
  math: {{dataset: math, share: 5, max_repeats: 4}}
"""
CHAT = f"""
builder: packed_chat
tokenizer: {SMOL}
unit_bytes: 9000
mix:
  long: {{data_files: long.jsonl, share: 2}}
  short: {{data_files: short.jsonl, messages_column: turns, share: 1, max_repeats: 3}}
"""


def write_inputs(home):
    texts = [text[:3000] for text in topics.values()]
    write_parquet(
        home / "web/a.parquet", texts * 2, 16, score=[n % 9 for n in range(2 * len(texts))]
    )
    sources = sorted(Path(json.__file__).parent.parent.glob("*.py"))[:40]
    write_jsonl(
        home / "code/a.jsonl", [{"content": path.read_text("latin-1")[:2000]} for path in sources]
    )
    sums = [f"{a} times {a + 7} is {a * (a + 7)}." for a in range(60)]
    datasets.Dataset.from_dict({"text": sums}).save_to_disk(home / "math")
    write_jsonl(home / "evals/a.jsonl", [{"question": texts[5][200:400]}])
    for name, column, size in (("long", "messages", 500), ("short", "turns", 60)):
        turns = [
            [{"role": "user", "content": t[:20]}, {"role": "assistant", "content": t[:size]}]
            for t in texts
        ]
        write_jsonl(home / f"{name}.jsonl", [{column: chat} for chat in turns])


def cli(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def data(folder):
    return {name: data for name, data in folder_files(folder).items() if name.startswith("data/")}


@pytest.mark.parametrize("text", [PRETRAIN, CHAT], ids=["text", "chat"])
def test_every_way_to_run_a_mix_gives_the_same_rows(text):
    write_inputs(Path("project"))
    (recipe := Path("project/mix.yaml")).write_text(text + "token_cache: cache\n")
    with pytest.raises(TokpackError, match="Run `tokpack tokenize`"):
        tokpack.build(recipe, out="ranks", rank=0, world_size=2)
    for command in (["tokenize"], ["build", "--out", "ranks"]):
        for rank in range(2):
            cli(command[0], recipe, *command[1:], "--rank", rank, "--world-size", 2, "--workers", 1)
    assert len(list(Path("ranks/.tokpack").rglob("train-*.json"))) > 3
    stats = json.loads(cli("stats", recipe, "--json"))
    provenance = json.loads(cli("build", recipe, "--out", "ranks", "--json"))
    shutil.rmtree("project/cache")
    tokpack.build(recipe, out="local", workers=2)
    cli("build", "local/recipe.yaml", "--out", "again", "--workers", 1)
    assert data("ranks") == data("local") == data("again")
    loaded, streamed = (
        tokpack.load_dataset(recipe, num_proc=2),
        tokpack.load_dataset(recipe, streaming=True),
    )
    for split, ledger in tokpack.ledger("local").items():
        assert loaded[split].to_list() == list(streamed[split]) == folder_rows("local", split)
        assert len(stats[split].pop("length_percentiles")) == 4
        listed = stats[split].pop("contaminated", [])
        assert bool(listed) == ("contaminated" in ledger["skipped_by_reason"])
        assert stats[split] == ledger == tokpack.ledger(loaded[split])
    assert json.loads(cli("verify", "local", "--against", recipe, "--all", "--json")) == provenance
    shown, card = cli("stats", recipe), Path("local/README.md").read_text()
    for name, part in stats["train"]["parts"].items():
        assert f"{part['share']:.2%}" in shown and f"| `{name}` | {part['documents']:,} |" in card
    assert "past the end" in shown and "\N{BLACK SQUARE}" * 16 in shown
    if text == PRETRAIN:
        assert {"contaminated", "duplicate", "filtered"} < stats["train"][
            "skipped_by_reason"
        ].keys()


def test_keywords_and_flags_override_a_file(tiny):
    path = write_part(0, [2] * 10)
    keys = {
        "builder": "packed_text",
        "tokenizer": tiny,
        "data_files": path,
        "seq_len": 6,
        "positions": True,
        "out": "a",
    }
    Path("r.json").write_text(json.dumps(keys, indent="\t"), "utf-8-sig")
    cli("build", "r.json")
    cli("build", "a/recipe.yaml", write_part(1, [2]), "--seq-len", 8, "--blocks", 2, "--out", "b")
    assert (
        len(folder_rows("a")) == 10
        and tokpack.load_dataset("r.json", seq_len=12)["train"].num_rows == 5
    )
    (row,) = folder_rows("b")
    assert row["input_ids"][0] == 1 and len(row["position_ids"]) == len(row["block_idx"]) == 8


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("seq_lne: 8", "line 3: Unknown option 'seq_lne'. Did you mean 'seq_len'"),
        ("seq_len: 8\nseq_len: 9", "line 4: 'seq_len' is given twice, first on line 3"),
        ("seq_len: long", "line 3: seq_len must be a whole number"),
        ("data_files: *.jsonl", "line 3: .* put quotes"),
        ("data_files: nowhere.jsonl", "line 3: No file matches"),
        ("mix:\n  a: {data_files: part0.jsonl, share: 1}\n  b: part0.jsonl", "line 5: .* but not 'b'. Give all one"),
        ("mix:\n  a:\n    data_files: part0.jsonl\n    shares: 1", "line 6: .* Did you mean 'share'"),
        ("mix:\n  a:\n    data_files: part0.jsonl\n    share: 0", "line 6: share must be above 0"),
        ("mix:\n  a:\n    tokenizer: x", "line 5: All parts share one tokenizer"),
        ("mix:\n  a: {share: 1}", "line 4: The part 'a' has no input"),
        ("mix:\n  a: part0.jsonl\n  a: part0.jsonl", "line 5: 'a' is given twice"),
        ("mix: {a: part0.jsonl}\ndata_files: part0.jsonl", "line 3: .* is not read"),
        (
            "total_tokens: 1.5K\nmix:\n  a: {data_files: part0.jsonl, share: 1}",
            "line 5: The part 'a' has 60 tokens, and is to give 1,500. Set max_repeats to 25, or total_tokens to at most 60",
        ),
        ("data_files: part0.jsonl\nmax_repeats: 2", "line 4: max_repeats has no effect"),
        ("data_files: part0.jsonl\ndecontaminate: gone", "line 4: No file matches"),
        ("".join(f"k{n}: &k{n} [{', '.join([f'*k{n - 1}' if n else '1'] * 9)}]\n" for n in range(9)), "repeated too much"),
    ],
)  # fmt: skip
def test_a_bad_recipe_is_refused_with_its_line(tiny, lines, message, monkeypatch):
    monkeypatch.setattr("tokpack.recipes.files._MAX_VALUES", 1000)
    write_part(0, [2] * 10)
    Path("r.yaml").write_text(f"builder: packed_text\ntokenizer: {tiny}\n{lines}\n")
    for run in (lambda: tokpack.build("r.yaml", out="out"), lambda: tokpack.load_dataset("r.yaml")):
        with pytest.raises(TokpackError, match=f"^r.yaml.*{message}"):
            run()
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("builder", "options"),
    [
        ("packed_text", {"filters": [[("text", "!=", "1")], [("text", "==", "2")]], "processors": [Positions(), Blocks(2)]}),
        ("packed_text", {"format": "llmc", "shard_tokens": 9, "add_tokens": "<m>", "splits": {"test": "train"}}),
        ("openwebtext", {"seq_len": 5, "validation_docs": 2, "tokenizer": "an object"}),
        ("synthetic", {"seed": 3}),
    ],
)  # fmt: skip
def test_a_folders_recipe_rebuilds_it_from_exactly_the_same_files(tiny, builder, options):
    if builder != "synthetic":
        tokenizer = numbers_tokenizer() if "tokenizer" in options else tiny
        options = options | {
            "data_files": Path(write_jsonl("in/a.jsonl", ["1", "2 3 4"] * 3)).parent,
            "tokenizer": tokenizer,
        }
    first = tokpack.build(builder, out="deep/out", **options)
    write_jsonl("in/later.jsonl", ["5"])
    assert tokpack.build("deep/out/recipe.yaml", out="again")["splits"] == first["splits"]
    assert str(Path.cwd()) not in Path("deep/out/recipe.yaml").read_text()


def test_a_folders_recipe_keeps_each_parts_own_way_of_reading(tiny):
    Path("a.csv").write_text("id;body\n1;1 2\n2;3 4\n", "utf-16")
    Path("b.log").write_text("5 6--7 8--9")
    table = {"encoding": "utf-16", "delimiter": ";", "csv_quotes": False, "text_column": "body"}
    text = {"input_format": "text", "doc_separator": "--", "max_docs": 2}
    mix = {
        "table": {"data_files": "a.csv", "share": 2, "max_repeats": 2, **table},
        "text": {"data_files": "b.log", "share": 1, **text},
    }
    first = tokpack.build("packed_text", mix=mix, tokenizer=tiny, out="out")
    assert [part["tokens"] for part in tokpack.ledger("out")["train"]["parts"].values()] == [12, 6]
    assert tokpack.build("out/recipe.yaml", out="again")["splits"] == first["splits"]


def test_a_folders_recipe_never_builds_other_rows_silently(tiny):
    path, mine = (
        write_jsonl("a.jsonl", ["1 2"]),
        [lambda batch: {"n": [1] * len(batch["input_ids"])}],
    )
    tokpack.build("packed_text", path, tokenizer=tiny, out="coded", processors=mine)
    with pytest.raises(TokpackError, match="recipe.yaml, line .* Give instances"):
        tokpack.build("coded/recipe.yaml", out="again")
    tokpack.build("coded/recipe.yaml", out="again", processors=mine)
    assert data("again") == data("coded")
    tokpack.build("packed_text", path, tokenizer=tiny, out="out")
    write_jsonl(path, ["1 2 3"])
    with pytest.raises(TokpackError, match="not the recipe with the fingerprint"):
        tokpack.build("out/recipe.yaml", out="other")
    with pytest.raises(TokpackError, match="not the recipe with the fingerprint"):
        cli("build", "out/recipe.yaml", "--out", "other")


@pytest.mark.parametrize("name", ["a: b #c.txt", "é😀.txt", "\udcff.txt", "~a.txt"])
def test_the_written_recipe_finds_a_file_of_any_name(tiny, name):
    (file := Path(name).absolute()).write_text("1 2")
    first = tokpack.build("packed_text", file, tokenizer=tiny, out="out")
    assert tokpack.build("out/recipe.yaml", out="again")["splits"] == first["splits"]
