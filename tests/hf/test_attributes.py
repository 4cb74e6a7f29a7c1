"""A builder's attributes, configs and `_info()`, and the files that its arguments name."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import datasets
import pytest

import tokpack
from tokpack import TokpackError
from tokpack.builders import PackedText
from tokpack.output.card import split_card
from tokpack.processors import Positions

from support import EOS, call_cli, folder_rows, write_jsonl

SCRIPT = """
import datasets
from tokpack.builders import PackedText


class Config(datasets.BuilderConfig):
    def __init__(self, word="1", seq_len=None, **others):
        super().__init__(**others)
        self.word, self.seq_len = word, seq_len


class Words(PackedText):
    seq_len = 4
    doc_bos = True
    BUILDER_CONFIG_CLASS = Config
    BUILDER_CONFIGS = [Config(name="short"), Config(name="long", word="2", seq_len=6)]

    def _generate_examples(self):
        yield 0, {"text": self.config.word}
"""


@pytest.fixture
def first(tiny):
    Path("words.py").write_text(SCRIPT)
    return lambda builder, *name, **options: tokpack.load_dataset(
        builder, *name, split="train", **{"tokenizer": tiny} | options
    )[0]


@pytest.mark.parametrize(
    "name, options, word, length",
    [
        ("short", {}, 1, 4),
        ("long", {}, 2, 6),
        ("long", {"seq_len": 1024}, 2, 1024),
        ("short", {"word": "3", "seq_len": 5}, 3, 5),
    ],
)
def test_a_keyword_beats_a_config_which_beats_the_class(first, tiny, name, options, word, length):
    expected = [98, word, *[EOS] * (length - 2)]
    assert first("words.py", name, **options)["input_ids"] == expected
    assert first("words.py", config_name=name, **options)["input_ids"] == expected
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    call_cli("build", "words.py", "--name", name, "--tokenizer", tiny, *flags, "--out", "out")
    tokpack.build("out/recipe.yaml", out="again")
    tokpack.build("words.py", config_name=name, tokenizer=tiny, out="third", **options)
    for out in ("out", "again", "third"):
        assert folder_rows(out)[0]["input_ids"] == expected


def test_a_flag_turns_off_what_the_class_turns_on(first, tiny):
    call_cli("build", "words.py", "--name=short", "--tokenizer", tiny, "--no-doc-bos", "--out=out")
    tokpack.build("out/recipe.yaml", out="again")
    assert (
        folder_rows("again")
        == folder_rows("out")
        == [{"input_ids": [1, *[EOS] * 3], "seq_lengths": [2]}]
    )


@pytest.mark.parametrize(
    "name, options, message",
    [
        (None, {}, "has the configs 'short', 'long'. Choose one with name"),
        (None, {"seq_len": 8}, "has the configs"),
        ("lung", {}, "no config 'lung'. Did you mean 'long'"),
        ("long", {"wort": "3"}, "Unknown option 'wort'. Did you mean 'word'"),
    ],
)
def test_a_mistake_in_the_config_is_named(first, name, options, message):
    with pytest.raises(TokpackError, match=message):
        first("words.py", name, **options)


def test_every_kind_of_attribute_sets_its_option(tiny):
    class Base(PackedText):
        tokenizer, data_files, seq_len = tiny, write_jsonl("a.jsonl", ["1 2"]), 9

    class ByClass(Base):
        seq_len, positions = 4, True

    class ByProperty(Base):
        processors = (Positions(),)
        seq_len = property(lambda self: 4)

    class ByInit(ByClass):
        seq_len = 9

        def __init__(self, **options):
            super().__init__(**options)
            self.seq_len = 4

    for builder in (ByClass, ByProperty, ByInit):
        (row,) = tokpack.load_dataset(builder, split="train")
        assert (row["input_ids"], row["position_ids"]) == ([1, 2, EOS, EOS], [0, 1, 2, 0])
    texts = datasets.Dataset.from_dict({"text": ["3"]})
    assert tokpack.load_dataset(ByClass, dataset=texts)["train"][0]["input_ids"][0] == 3
    tokpack.build(ByClass, out="out")
    tokpack.build("out/recipe.yaml", out="again")
    assert folder_rows("again") == [row]


def test_flags_and_processors_add_up_between_a_class_and_its_caller(first, tiny):
    def first_id(batch):
        return {"first": [ids[0] for ids in batch["input_ids"]]}

    Path("flagged.py").write_text(SCRIPT.replace("doc_bos = True", "positions = True"))
    Path("listed.py").write_text(
        "from tokpack.processors import Blocks\n"
        + SCRIPT.replace("doc_bos = True", "processors = [Blocks(2)]")
    )
    assert {"position_ids", "first"} < first("flagged.py", "short", processors=[first_id]).keys()
    assert "block_idx" not in first("listed.py", "short", processors=[first_id])
    for script, flag, columns in [
        ("listed.py", "--positions", {"position_ids", "block_idx"}),
        ("flagged.py", "--no-positions", set()),
    ]:
        call_cli(
            "build", script, "--name=short", "--tokenizer", tiny, flag, "--out=out", "--overwrite"
        )
        tokpack.build("out/recipe.yaml", out="again", overwrite=True)
        assert folder_rows("again")[0].keys() & {"position_ids", "block_idx"} == columns


def test_a_flag_for_a_configs_field_has_the_type_of_its_annotation(tiny):
    script = SCRIPT.replace("seq_len=None, **", "seq_len=None, times: int | None = None, **")
    script = script.replace("        self.word,", "        self.times = times\n        self.word,")
    Path("words.py").write_text(
        script.replace("self.config.word", "self.config.word * self.config.times")
    )
    call_cli("build", "words.py", "--name=long", "--times=2", "--tokenizer", tiny, "--out=out")
    assert folder_rows("out")[0]["input_ids"][1] == 22


def test_an_attribute_that_is_no_value_of_its_option_is_named():
    with pytest.raises(TokpackError, match="(?s)format is 'txt'.*attribute 'format' of Mine"):
        type("Mine", (PackedText,), {"format": "txt"})(data_files="a")


ABOUT = {
    "description": "Tales <b>of</b> old.",
    "license": "CC-BY-4.0",
    "homepage": "https://example.org/tales",
    "citation": "@book{tales,\n<!-- /tokpack -->\n}",
}


class Tales(PackedText):
    def _info(self):
        return datasets.DatasetInfo(**ABOUT)


def test_what_info_says_is_kept_in_the_dataset_and_on_the_card(tiny):
    options = {"data_files": write_jsonl("a.jsonl", ["1"]), "tokenizer": tiny}
    for streaming in (False, False, True):
        rows = tokpack.load_dataset(Tales, split="train", streaming=streaming, **options)
        assert {name: getattr(rows.info, name) for name in ABOUT} == ABOUT
        assert list(rows.features) == ["input_ids", "seq_lengths"]
    tokpack.load_dataset(Tales, split="train", **options).save_to_disk("saved")
    assert tokpack.ledger(datasets.load_from_disk("saved"))["documents"] == 1
    tokpack.build(Tales, out="out", **options)
    tokpack.export("saved", out="exported")
    for out in ("out", "exported"):
        metadata, text = split_card(Path(out, "README.md").read_text())
        assert metadata["license"] == "cc-by-4.0" and text.count("\n<!-- /tokpack -->") == 1
        for said in (
            r"Tales \<b\>of",
            "CC-BY-4.0",
            "`https://example.org/tales`",
            "    @book{tales,",
        ):
            assert said in text
    tokpack.build(Tales, out="out", license="mit", description="Mine.", **options)
    metadata, text = split_card(Path("out/README.md").read_text())
    assert metadata["license"] == "mit" and "Mine." in text and "@book" in text


def test_a_licence_that_the_hub_has_no_id_for_stays_out_of_the_yaml(tiny):
    info = datasets.DatasetInfo(license="For research only")
    builder = type("Mine", (PackedText,), {"_info": lambda self: info})
    tokpack.build(builder, write_jsonl("a.jsonl", ["1"]), tokenizer=tiny, out="out")
    metadata, text = split_card(Path("out/README.md").read_text())
    assert "license" not in metadata and "For research only" in text


class Reading(PackedText):
    def documents(self, path):
        yield Path("own/a.txt").read_text()


class ByArgument(Reading):
    def __init__(self, source, **options):
        super().__init__(**options)
        self.source = source


@dataclasses.dataclass
class WithSource(datasets.BuilderConfig):
    source: Path | None = None


class ByConfig(Reading):
    BUILDER_CONFIG_CLASS = WithSource


class ByAttribute(Reading):
    source = Path("own/a.txt")


class ByDataDir(PackedText):
    def _split_generators(self, dl_manager):
        return [datasets.SplitGenerator("train")]

    def _generate_examples(self):
        yield 0, Path(self.config.data_dir, "a.txt").read_text()


@pytest.mark.parametrize(
    "builder, options",
    [
        *(
            (ByArgument, {"source": s})
            for s in (Path("own/a.txt"), "own/a.txt", Path("own"), "own")
        ),
        (ByArgument, {"source": {"all": [Path("own/a.txt")]}}),
        (ByArgument, {"source": "own/*.txt"}),
        (ByConfig, {"source": Path("own/a.txt")}),
        (ByArgument, {"source": "own/?.txt"}),
        (ByAttribute, {}),
        (ByDataDir, {"data_dir": "own"}),
    ],
)
def test_a_file_that_an_argument_names_is_stamped_like_data_files(tiny, builder, options):
    Path("own").mkdir()
    options = options | {"tokenizer": tiny}

    def stream():
        return tokpack.load_dataset(builder, split="train", streaming=True, **options)

    Path("own/a.txt").write_text("1")
    tokpack.build(builder, out="out", **options)
    next(iter(before := stream()))
    assert tokpack.load_dataset(builder, **options)["train"][0]["input_ids"][0] == 1
    Path("own/a.txt").write_text("22")
    assert tokpack.load_dataset(builder, **options)["train"][0]["input_ids"][0] == 22
    with pytest.raises(TokpackError, match="The input has changed"):
        tokpack.build(builder, out="out", **options)
    (after := stream()).load_state_dict(before.state_dict())
    with pytest.raises(TokpackError, match="the files that its code's arguments name"):
        list(after)


def test_so_is_one_that_a_hook_sets(tiny):
    class ByHook(ByDataDir):
        def _split_generators(self, dl_manager):
            self.path = Path("a.txt")
            return super()._split_generators(dl_manager)

        def _generate_examples(self):
            yield 0, self.path.read_text()

    for number in (1, 22):
        Path("a.txt").write_text(str(number))
        assert tokpack.load_dataset(ByHook, tokenizer=tiny)["train"][0]["input_ids"][0] == number


def test_a_checkpoint_that_does_not_record_such_files_resumes(tiny):
    Path("own").mkdir()
    Path("own/a.txt").write_text("1 2 3 4 5")
    options = {"tokenizer": tiny, "seq_len": 3, "split": "train", "streaming": True}
    first, second = (tokpack.load_dataset(ByAttribute, **options) for _ in range(2))
    next(iter(first))
    state = json.dumps(first.state_dict())
    second.load_state_dict(
        json.loads(without := re.sub(r', \\"the files that[^:]*: \\"\w+\\"', "", state))
    )
    assert without != state and [row["input_ids"] for row in second] == [[4, 5, EOS]]


def test_the_folder_leads_to_a_scripts_data_dir_and_its_card_names_no_path(tiny):
    Path("own").mkdir()
    Path("own/a.txt").write_text("1")
    source = "import datasets\nfrom pathlib import Path\nfrom tokpack.builders import PackedText\n"
    Path("mine.py").write_text(source + inspect.getsource(ByDataDir))
    call_cli(
        "build", "mine.py", "--data-dir", Path("own").absolute(), "--tokenizer", tiny, "--out=a/out"
    )
    tokpack.build("a/out/recipe.yaml", out="again")
    assert folder_rows("again") == folder_rows("a/out")
    assert "--data-dir own " in Path("a/out/README.md").read_text()


def test_given_files_replace_a_classs_hub_dataset_with_its_config(tiny):
    class OfHub(tokpack.builders.PackedText):
        dataset, dataset_config = "me/texts", "news"

    files = write_jsonl("a.jsonl", ["1 2"])
    rows = tokpack.load_dataset(OfHub, data_files=files, tokenizer=tiny, split="train")
    assert rows[0]["input_ids"][:3] == [1, 2, 99]
