"""A recipe file is read as it was typed."""

import datetime
import json
import random
import shlex
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
import yaml
from click.testing import CliRunner

import tokpack
from tokpack import TokpackError
from tokpack.api import building
from tokpack.cli import app
from tokpack.core.options import Options
from tokpack.hf.recipes import opened, with_recipe_file
from tokpack.output.options import OutputOptions
from tokpack.processors.flags import ProcessorFlags, flag_values, with_processors
from tokpack.recipes.registry import RECIPES

from support import folder_rows, write_jsonl

# Each is something other than text to some version of YAML.
NAMES = [
    "3.1",
    "3.10",
    "no",
    "On",
    "2024_10",
    "1e3",
    "0x10",
    "1:30",
    "2024-01-02",
    "020",
    "0123e45",
]
HEAD = "# Build these rows again with: tokpack build recipe.yaml --out OUT\n"


def read(lines, builder="packed_text", path="r.yaml", head=""):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"{head}builder: {builder}\n{lines}\n")
    with with_recipe_file(path, {}, OutputOptions) as (_, keywords):
        return keywords


def here(path):
    return str(Path(path).resolve())


def cli(line):
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("name", [*NAMES, "null", "1234567"])
def test_a_name_is_text_wherever_it_stands(name):
    part = f"{{data_files: {{{name}: [{name}]}}, splits: {{{name}: {name}}}, text_column: {name}}}"
    keywords = read(f"mix:\n  {name}: {part}\nadd_tokens: [{name}]\nfilters: [[{name}, '>', 1]]")
    files = {"data_files": {name: [here(name)]}, "splits": {name: name}, "text_column": name}
    assert keywords == {"mix": {name: files}, "add_tokens": [name], "filters": [[name, ">", 1]]}


def test_parts_whose_names_are_equal_as_numbers_are_both_built(tiny):
    write_jsonl("a.jsonl", ["1"]), write_jsonl("b.jsonl", ["2"])
    read(f"tokenizer: {tiny}\nmix:\n  3.1: a.jsonl\n  3.10: b.jsonl")
    first = tokpack.build("r.yaml", out="out")
    assert list(first["splits"]["train"]["ledger"]["parts"]) == ["3.1", "3.10"]
    assert tokpack.build("out/recipe.yaml", out="again")["splits"] == first["splits"]


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("seq_len: 0512", 512),
        ("seq_len: 0x200", 512),
        ("seq_len: '512'", 512),
        ("seq_len: 512.0  # a comment", 512),
        ("seed: 1_000", 1000),
        ("max_docs: 2M", 2_000_000),
        ("max_docs: ~", None),
        ("max_docs:  # 100", None),
        ("max_docs: none", None),
        ("mix: {a: {share: 020, max_docs: 010}}", {"a": {"share": 20, "max_docs": 10}}),
        ("mix: {a: &a {share: 010}, no: {<<: *a, max_docs: 1}}", {"a": {"share": 10}, "no": {"share": 10, "max_docs": 1}}),
        ("mix: {a: {<<: {share: 1}, share: 2}}", {"a": {"share": 2}}),
        ("validation_fraction: 1e-2", 0.01),
        ("dedup: yes", True),
        ("dedup: Off", False),
        ("dataset_revision: 0123456", "0123456"),
        ("fingerprint: 1234567812345678", "1234567812345678"),
        ("doc_separator: null", None),
        ("doc_separator: =", "="),
        ("doc_separator: '###'", "###"),
        ('doc_separator: "\\n"', "\n"),
        ("doc_separator: \\newpage # of LaTeX", "\\newpage"),
        ("filters: [lang, in, [no, sv, null]]", ["lang", "in", ["no", "sv", None]]),
        ("filters: [[p, <, 1e-3], [zip, ==, 01234], [ok, ==, true]]", [["p", "<", 0.001], ["zip", "==", "01234"], ["ok", "==", True]]),
        ("chat_template_kwargs: {on: false, n: 5, t: '5', day: 2024-01-02, at: 1:30, x: ~}", {"on": False, "n": 5, "t": "5", "day": "2024-01-02", "at": "1:30", "x": None}),
        ("slots: {1.10: 010}", {"1.10": 10}),
        ("storage_options: {anon: true, retries: 3}", {"anon": True, "retries": 3}),
    ],
)  # fmt: skip
def test_a_value_has_its_options_type(line, value, caplog):
    name = line.partition(":")[0]
    builder = "packed_chat" if name in ("slots", "chat_template_kwargs") else "packed_text"
    assert read(line, builder) == {name: value} and not caplog.text


@pytest.mark.parametrize(
    ("line", "value", "advice"),
    [
        ("doc_separator: ###", None, "line 2: # starts a comment, so the value is empty. If that is part of it, put quotes around it: '###'"),
        ("doc_separator: --- #1", "---", "'--- #1'"),
        ("doc_separator: \\n\\n", "\\n\\n", 'double quotes around the value, as in "\\n"'),
        ("doc_separator: “a”", "“a”", "'“a”' starts with a curly quote"),
        ("doc_separator: \xa0a", "\xa0a", "or a no-break space, which is read as part of it"),
        ("seq_len: 4K", 4000, "seq_len is 4K, which is 4,000. For 4,096, type 4096."),
        ("chat_template_kwargs: {think: no}", {"think": False}, 'Type false, or "no" for the text'),
    ],
)  # fmt: skip
def test_a_likely_mistake_is_read_as_before_with_a_warning(line, value, advice, caplog):
    assert [*read(line, "packed_chat").values()] == [value]
    assert advice in caplog.text and len(caplog.records) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seed: 1:30", "seed must be a whole number, not '1:30'"),
        ("mix: {a: {share: 70%}}", "share must be a finite number, not '70%'"),
        ("dedup: 1", "dedup must be true or false, not '1'"),
        ("chat_template: {{a}}", "put quotes around a value that .* braces"),
        ("out: !ENV a", "could not determine a constructor"),
        ("out: $NOWHERE/a", r"The variable '\$NOWHERE' is not set"),
        ("data_files: ['${BLANK}/a']", r"The variable '\${BLANK}' is not set"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_line(line, message, monkeypatch):
    monkeypatch.setenv("BLANK", "")
    with pytest.raises(TokpackError, match=f"^r.yaml, line 2: .*{message}"):
        read(line)


@pytest.mark.parametrize("name", ["token_cache", "out", "data_files", "tokenizer", "dataset"])
def test_a_variable_that_opens_a_path_is_expanded(name, monkeypatch, caplog):
    for variable, value in {"SCRATCH": "/s", "WHO": "me", "B": "s3://b", "HOME": "/h"}.items():
        monkeypatch.setenv(variable, value)
    paths = {"$SCRATCH/t": "/s/t", "${SCRATCH}x/$WHO": "/sx/me", "~/t": "/h/t", "$B/t": "s3://b/t"}
    for typed, path in (paths | {"s3://b/$WHO": "s3://b/$WHO"}).items():
        assert read(f"{name}: {typed}") == {name: path}
    assert not caplog.text


def test_a_later_variable_stays_with_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("WHO", "me")
    assert read("out: /s/$WHO") == {"out": "/s/$WHO"} and "is not expanded" in caplog.text


def test_a_value_that_is_overridden_or_unused_is_not_read():
    Path("r.yaml").write_text("builder: synthetic\nout: $NOWHERE\nseed: many")
    with opened("r.yaml", None, {"seed": 3}, Options) as (recipe, _):
        assert recipe.seed == 3


@pytest.mark.parametrize("name", ["chat_template", "tokenizer", "schema", "dataset"])
def test_a_path_is_never_taken_from_the_current_folder(name):
    Path("mine").write_text("{{ messages }}")
    with pytest.raises(TokpackError, match=f"line 2: {name} is 'mine', which lies in the current"):
        read(f"{name}: mine", "packed_chat", "sub/r.yaml")
    Path("sub/mine").touch()
    assert read(f"{name}: mine", "packed_chat", "sub/r.yaml") == {name: here("sub/mine")}


def test_a_script_is_not_taken_from_the_current_folder_and_a_preset_is_no_path():
    for name in ("mine", "invoice", "none", "packed_chat"):
        Path(name).mkdir()
    with pytest.raises(TokpackError, match="line 1: builder is 'mine', which lies in the current"):
        read("", "mine", "sub/r.yaml")
    keywords = read("schema: invoice\nchat_template: none", "packed_chat", "sub/r.yaml")
    assert keywords == {"schema": "invoice", "chat_template": "none"}


def test_a_doubled_byte_order_mark_changes_nothing():
    Path("r.yaml").write_text("\ufeffbuilder: packed_text\nseq_len: 8\n", "utf-8-sig")
    with with_recipe_file("r.yaml", {}, Options) as (builder, keywords):
        assert (builder, keywords) == ("packed_text", {"seq_len": 8})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_json_is_read_as_json_reads_it(encoding, ensure_ascii):
    text = "😀 é\x7f\x85\u2028\t\\n\"/ # '"
    keys = {"doc_separator": text, "filters": [["😀", "<", 1e-05]], "seq_len": 8, "dedup": True}
    written = json.dumps(keys | {"builder": "packed_text"}, indent="\t", ensure_ascii=ensure_ascii)
    Path("r.json").write_text(written, encoding)
    with with_recipe_file("r.json", {}, Options) as (_, keywords):
        assert keywords == keys
    Path("r.json").write_text(written.replace("dedup", "seq_len"), encoding)
    with pytest.raises(TokpackError, match="line 11: 'seq_len' is given twice, first on line 10"):
        tokpack.stats("r.json")


KEYS = {"builder": "packed_text", "doc_separator": "é 😀", "seq_len": 8}
CLEAN = {
    "r.yaml": 'builder: packed_text\ndoc_separator: "é 😀"\nseq_len: 8\n',
    "r.json": json.dumps(KEYS, indent=2, ensure_ascii=False),
}


def read_saved(name, change):
    saved = change(CLEAN[name])
    Path(name).write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    with with_recipe_file(name, {}, Options) as (builder, keywords):
        return {"builder": builder, **keywords}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "  \n\n"),
        lambda text: text.replace('"é 😀"', json.dumps("é 😀")),
        lambda text: json.dumps(KEYS, separators=(",", ":")),
    ],
)
def test_how_a_file_is_saved_changes_no_value(name, change, caplog):
    assert read_saved(name, change) == KEYS and not caplog.text


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.encode("cp1252", "replace"), "saved as UTF-8"),
        (lambda text: text.encode("utf-16-le"), "saved as UTF-8"),
        (lambda text: f"```\n{text}\n```", "Line 1 is a code fence"),
        (lambda text: f"// rows\n{text}", "Line 1 has a comment"),
        (lambda text: text.replace("é 😀", r"C:\data"), "Line . has a path with backslashes"),
        (lambda text: text.replace("é 😀", r"\xe9 \ud83d\ude00"), "so type the emoji"),
        (lambda text: f"{text}\n---\n{text}", "expected a single document"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(name, change, cause):
    with pytest.raises(TokpackError, match=f"{name}.*{cause}"):
        read_saved(name, change)


def test_a_no_break_space_is_a_space_in_json_and_is_named_in_yaml():
    assert read_saved("r.json", lambda text: text.replace(": ", ":\xa0")) == KEYS
    with pytest.raises(TokpackError, match="Line 1 has a no-break space"):
        read_saved("r.yaml", lambda text: text.replace(": ", ":\xa0", 1))


def test_null_in_json_is_never_a_name():
    Path("r.json").write_text('{"builder": "packed_text", "text_column": null}')
    with pytest.raises(TokpackError, match="line 1: text_column must be a string, not None"):
        tokpack.stats("r.json")


SCRIPT = """
import datetime
from pathlib import Path
from typing import Literal

from tokpack.builders import PackedText


class Mine(PackedText):
    def __init__(
        self, lang="en", title="a", size: int = 1, step=1, limit=None, ids: list[int] = (),
        words: Path | None = None, change: dict | None = None, level: Literal[1, 2] = 1,
        since: datetime.date | None = None, **options,
    ):
        super().__init__(**options)
"""


def test_a_scripts_own_options_have_their_types_and_the_untyped_ones_any():
    Path("sub").mkdir()
    Path("sub/mine.py").write_text(SCRIPT)
    lines = "lang: no\ntitle: null\nsize: 010\nstep: 0.5\nlimit: 5\nids: 07\nwords: w\nchange: {1: 2, no: a}"
    assert read(f"{lines}\nlevel: 2\nsince: 2024-01-02", "mine.py", "sub/r.yaml") == {
        "lang": "no", "title": None, "size": 10, "step": 0.5, "limit": 5, "ids": [7], "words": Path(here("sub/w")),
        "change": {1: 2, "no": "a"}, "level": 2, "since": datetime.date(2024, 1, 2),
    }  # fmt: skip
    with pytest.raises(TokpackError, match="line 2: size must be a whole number"):
        read("size: many", "mine.py", "sub/r.yaml")


@pytest.mark.parametrize("head", [HEAD, f"\ufeff{HEAD}"])
def test_what_an_earlier_build_wrote_reads_to_the_same_values(head, caplog):
    values = [*NAMES, "null", "###", "a #1", "\\n", "\n", "😀", "", 1e-05, 1e16, -3, True]
    values += ["é\udce9", "“a”"]
    keys = {
        "filters": [[[name, "in", values] for name in NAMES]],
        "chat_template_kwargs": {str(value): value for value in values},
        "doc_separator": "\\n",
        "splits": None,
    }
    assert read(yaml.dump(keys), "packed_chat", head=head) == keys and not caplog.text


@pytest.mark.parametrize("path", ["out/../$HOME.txt", "out/$HOME/a.txt", "out/~/a.txt"])
def test_what_a_build_writes_reads_back_even_without_its_comment(tiny, path, caplog):
    file = Path(path).resolve()
    file.parent.mkdir(exist_ok=True, parents=True)
    file.write_text("1 2")
    options = {"tokenizer": tiny, "filters": [("text", "!=", "1e3")], "doc_separator": "020"}
    first = tokpack.build("packed_text", file, out="built", **options)
    written = Path("built/recipe.yaml").read_text().removeprefix(HEAD)
    Path("out").mkdir(exist_ok=True)
    Path("out/r.yaml").write_text(written.replace("../out/", "./"))
    assert tokpack.build("out/r.yaml", out="again")["splits"] == first["splits"]
    assert not caplog.text


def drawn(option, rng):
    """A value of the option's type, with the words that give it as a flag and in a file."""
    kind = option.kinds[0]
    if option.takes_none and rng.random() < 0.2:
        return None, option.words(None), rng.choice(["none", "null", "~", ""])
    if kind is bool:
        value = option.default is False or rng.random() < 0.5
        return (
            value,
            option.words(value),
            rng.choice(["no off False", "yes On true"][value].split()),
        )
    if kind in (int, float):
        value = rng.randint(8, 256) if kind is int or option.maximum != 0.999 else 0.25
        text = rng.choice(["{}", "0{}", "+{}", "{}e0"]).format(value)
    elif get_origin(kind) is Literal:
        value = text = rng.choice(get_args(kind))
    elif option.holds in ("paths", "path or name"):
        value = here(text := rng.choice(NAMES))
    else:
        value = text = rng.choice(NAMES)
    if option.cli == "repeated" and get_origin(kind) is dict:
        number = rng.randint(1, 9)
        value = {text: number if get_args(kind)[1] is not str else str(number)}
        return value, [option.flag, f"{text}={number}"], f"{{{text}: {number}}}"
    if option.flag == "--filter":
        return [(text, ">=", 0.5)], [option.flag, f"{text}>=5e-1"], f"[[{text}, '>=', 5e-1]]"
    word = value if option.holds != "values" else text
    if option.cli == "repeated":
        return [value], [option.flag, word], rng.choice([text, f"[{text}]"])
    return value, [option.flag, word], text


def all_values(options):
    """Every option's value, through all parts."""
    values = {name: getattr(options, name) for name in options._own}
    return values | {
        k: v for p in options._groups for k, v in all_values(getattr(options, p)).items()
    }


def outcome(builder, keywords):
    try:
        with opened(builder, None, keywords, OutputOptions) as (recipe, output):
            steps = {"processors": flag_values(recipe.processors)}
            return all_values(recipe) | all_values(output) | steps
    except TokpackError:
        return "refused"


@pytest.mark.parametrize("builder", RECIPES)
def test_a_file_flags_and_keywords_give_one_recipe(builder, monkeypatch):
    declared = RECIPES[builder].declared() | OutputOptions.declared() | ProcessorFlags.declared()
    options = {k: o for k, o in declared.items() if o.cli != "none" and o.holds != "parts"}
    if not RECIPES[builder].HAS_DOCUMENTS:
        del options["format"]
    for name in NAMES:
        Path(name).write_text("{{ messages }}")
    flagged = []
    monkeypatch.setattr(building, "build", lambda *a, **k: flagged.append(outcome(*a, k)))
    rng, accepted = random.Random(23), 0
    for name in options:
        others = rng.sample(sorted(options), 2)
        if "splits" in (name, *others):
            others.append("dataset")  # Without one, the flag takes a glob.
        draws = {k: drawn(options[k], rng) for k in dict.fromkeys([name, "out", *others])}
        keywords = {k: value for k, (value, _, _) in draws.items()}
        lines = "\n".join(f"{k}: {text}" for k, (_, _, text) in draws.items())
        # Even where the options contradict each other, each has its value.
        found = read(lines, builder)
        for key, value in keywords.items():
            assert options[key].convert or found[key] == value, lines
        try:
            expected = outcome(builder, with_processors(keywords))
            words = [word for _, flag, _ in draws.values() for word in flag]
            cli(shlex.join(["build", builder, *words, "--json"]))
        except TokpackError:
            expected = "refused"
            flagged.append(expected)
        assert outcome("r.yaml", {}) == flagged.pop() == expected, lines
        accepted += expected != "refused"
    assert accepted > len(options) / 4


ROWS = "seq_len: 8\npacking: best_fit\noverflow: drop\nshort_rows: keep\norigins: true\nblocks: 2"


@pytest.mark.parametrize("lines", ["seq_len: 8", "positions: true", ROWS])
def test_the_error_of_an_unpacked_format_gives_flags_that_fix_it(tiny, lines):
    path = write_jsonl("a.jsonl", ["1 2"])
    read(f"data_files: {path}\ntokenizer: {tiny}\n{lines}")
    with pytest.raises(TokpackError, match="To override the recipe file, give --") as error:
        cli("build r.yaml --format megatron --out out")
    remedy = str(error.value).rpartition("give ")[2].rstrip(".")
    assert ("--seq-len none" in remedy) == ("seq_len" in lines)
    cli(f"build r.yaml --format megatron --out out {remedy}")
    plain = tokpack.build("packed_text", path, tokenizer=tiny, format="megatron", out="plain")
    assert json.loads(Path("out/provenance.json").read_text())["command"] == plain["command"]


def test_none_takes_any_option_out_of_the_file(tiny):
    path = write_jsonl("a.jsonl", ["1 2", "1 2"])
    unset = {"filters": "a>1", "decontaminate": "gone", "seed": 3, "reduce_vocab": "gone"}
    unset |= {"doc_separator": "x", "text_column": "x", "splits": "a=b", "mix": "{a: gone}"}
    lines = "\n".join(f"{name}: {value}" for name, value in unset.items())
    Path("r.yaml").write_text(f"builder: packed_text\ntokenizer: {tiny}\ndedup: true\n{lines}")
    declared = RECIPES["packed_text"].declared() | ProcessorFlags.declared()
    flags = " ".join(f"{declared[name].flag} none" for name in unset)
    cli(f"build r.yaml {path} --out flags --no-dedup {flags}")
    tokpack.build("r.yaml", path, out="keywords", dedup=None, **dict.fromkeys(unset))
    tokpack.build("packed_text", path, tokenizer=tiny, out="plain")
    assert folder_rows("flags") == folder_rows("keywords") == folder_rows("plain")


def test_packed_rows_need_a_length():
    read("seq_len: 8")
    with pytest.raises(TokpackError, match="--seq-len none is for a format that is not packed"):
        cli("build r.yaml --seq-len none --out out")
