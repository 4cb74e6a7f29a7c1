"""Today's code against what the releases gave and stored. README.md says what the pins are."""

import json
import os
import shutil
import sys
from pathlib import Path

import datasets
import pytest
import transformers

import tokpack

from pins import pinned, pinned_2, pinned_3
from pins.declared import declared_options, help_text
from support import folder_files, folder_rows

PINS = Path(__file__).parent / "release-1"
FOLDERS = {
    "parquet": "packed_text",
    "megatron": "packed_text megatron",
    "nanogpt": "packed_text nanogpt",
}
RELEASES = [1, 2, 3]
LATER = {2: pinned_2, 3: pinned_3}
CHECKPOINTS = "checkpoints-3" if datasets.__version__[:2] == "3." else "checkpoints-5"
# The keys that a ledger may have gained since it was pinned, at any depth. A pinned key is compared
# even if it is listed here.
NEW_LEDGER_KEYS = {"text_bytes", "documents_also_in_train", "supervised_tokens", "supervised_share"}
NEW_LEDGER_KEYS |= {"stripped_values", "documents_repeated_across_parts"}
# The same for a batch of `Collator`.
NEW_BATCH_KEYS = {
    "use_cache",
    "seq_idx",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
}
# docs/upgrading.md gives these breaks. In a job of one process, None stands for the released default.
UNSET_SINCE_0_4 = {
    (name, argument): default
    for name in ("tokpack.Loader", "tokpack.stream")
    for argument, default in (("rank", "0"), ("world_size", "1"))
}
# So it does where the schema has no such setting.
UNSET_SINCE_0_4 |= {
    (f"tokpack.processors{module}.Scaffold", argument): default
    for module in ("", ".scaffold")
    for argument, default in (
        ("block_size", "32"),
        ("straddle", "'scaffold'"),
        ("on_invalid", "'error'"),
    )
}
# The one public module that was removed. docs/upgrading.md says where its names are.
REMOVED_MODULE = "tokpack.processors.vocab"


def stored(name, release=1):
    return json.loads((PINS.parent / f"release-{release}/{name}.json").read_text())


def cases(name):
    """The release and the name of each pin in the later releases' files of this name."""
    return [(release, key) for release in LATER for key in stored(name, release)]


def has_other_bytecode(name):
    is_of_script = pinned_3.SCRIPT in name or "a script" in name
    return is_of_script and sys.version_info[:2] != pinned_3.PYTHON


def public(kind, release):
    entries = stored("public", release).items()
    return {key.partition(" ")[2]: value for key, value in entries if key.startswith(kind)}


def assert_as_pinned(today, pin):
    def without_new_keys(today, pin):
        if not (isinstance(today, dict) and isinstance(pin, dict)):
            return today
        kept = [key for key in today if key in pin or key not in NEW_LEDGER_KEYS]
        return {key: without_new_keys(today[key], pin.get(key)) for key in kept}

    assert without_new_keys(today, pin) == pin


@pytest.mark.parametrize("name", stored("rows"))
def test_a_recipe_gives_the_rows_and_the_fingerprint_of_the_release(name):
    result = pinned.result_of(name, pinned.recipes(PINS)[name](), "out")
    assert_as_pinned(result, stored("rows")[name])


def test_streams_are_shuffled_as_in_the_release():
    assert pinned.orders() == stored("orders")


@pytest.mark.parametrize("name", stored(CHECKPOINTS))
def test_a_checkpoint_of_the_release_resumes(name):
    stream = pinned.streams(PINS)[name.partition(",")[0]]()
    stream.load_state_dict(stored(CHECKPOINTS)[name]["state"])
    assert pinned.next_rows(stream) == stored(CHECKPOINTS)[name]["rest"]


@pytest.mark.parametrize("format", FOLDERS)
def test_a_folder_of_the_release_verifies_and_is_not_built_again(format):
    name, folder = FOLDERS[format], shutil.copytree(PINS / format, "out")
    source = shutil.copy(PINS / "input/texts.jsonl", ".")
    os.utime(source, (1, 1))
    provenance = json.loads(Path("out/provenance.json").read_text())
    assert tokpack.verify(folder, against=source, sample=None) == provenance
    assert_as_pinned(tokpack.ledger(folder), stored("rows")[name]["ledgers"])
    options = pinned.recipes(PINS)[name]() | {"data_files": source}
    assert tokpack.build("packed_text", out=folder, **options) == provenance
    assert folder_files(folder) == folder_files(PINS / format)


def test_the_rows_of_the_releases_folder_load_and_stream():
    rows = folder_rows(PINS / "parquet")
    assert len(rows) == stored("rows")["packed_text"]["ledgers"]["train"]["rows"]
    assert datasets.load_dataset(str(PINS / "parquet"), split="train").to_list() == rows
    assert list(tokpack.stream(PINS / "parquet", seed=None)) == rows


def test_a_vocabulary_of_the_release_opens_whole_and_is_chosen_again():
    loaded, chosen = tokpack.VocabMap.load(PINS / "vocab"), pinned.vocabulary(PINS)
    assert (loaded.ids.tolist(), loaded.coverage) == (chosen.ids.tolist(), chosen.coverage)
    loaded.save("again")
    assert folder_files("again") == folder_files(PINS / "vocab")
    assert len(transformers.AutoTokenizer.from_pretrained(PINS / "vocab/tokenizer")) == len(loaded)


@pytest.mark.parametrize("release, name", cases("rows"))
def test_a_recipe_gives_the_rows_and_the_fingerprint_of_a_later_release(release, name):
    pinned_2.copy_pins()
    result = pinned.result_of(name, LATER[release].recipes()[name](), "out")
    pin = stored("rows", release)[name]
    if has_other_bytecode(name):
        del result["fingerprint"], pin["fingerprint"]
    assert_as_pinned(result, pin)


def test_stats_are_those_of_the_second_release():
    pinned_2.copy_pins()
    assert_as_pinned(pinned_2.stats(), stored("stats", 2))


@pytest.mark.parametrize("file, name", pinned_2.RECIPE_FILES.items())
def test_a_recipe_file_of_the_second_release_builds_its_rows_and_is_written_again(file, name):
    pinned_2.copy_pins()
    file, pin = Path(f"release-2/recipes/{file}.yaml"), stored("rows", 2)[name]
    assert tokpack.build(file, out="again", workers=1)["fingerprint"] == pin["fingerprint"]
    assert pinned.content_of("again") == pin["rows"]
    pinned.result_of(name, pinned_2.recipes()[name](), "built/out")
    assert Path("built/out/recipe.yaml").read_text() == file.read_text()


@pytest.mark.parametrize(
    "release, folder, name",
    [(n, *item) for n, pins in LATER.items() for item in pins.FOLDERS.items()],
)
def test_a_folder_of_a_later_release_verifies_and_is_not_built_again(release, folder, name):
    pinned_2.copy_pins()
    folder, pin = Path(f"release-{release}", folder), stored("rows", release)[name]
    provenance, file = json.loads((folder / "provenance.json").read_text()), folder / "recipe.yaml"
    assert tokpack.verify(folder, against=file, sample=None) == provenance
    assert_as_pinned(tokpack.ledger(folder), pin["ledgers"])
    assert tokpack.build(file, out=folder, workers=1) == provenance
    assert folder_files(folder) == folder_files(PINS.parent / folder)
    tokpack.build(file, out="again", workers=1)
    assert pinned.content_of("again") == pinned.content_of(folder) == pin["rows"]


@pytest.mark.parametrize("name", ["release-2/mix", "release-2/decontaminated", pinned_3.ANNEAL])
def test_a_folder_of_a_later_release_verifies_loads_and_streams_without_its_input(name):
    folder = shutil.copytree(PINS.parent / name, "out")
    provenance = json.loads(Path("out/provenance.json").read_text())
    assert tokpack.verify(folder) == provenance
    for split, entry in provenance["splits"].items():
        rows = folder_rows(folder, split)
        assert len(rows) == entry["ledger"]["rows"] > 0
        assert_as_pinned(tokpack.ledger(folder)[split], entry["ledger"])
        assert datasets.load_dataset(str(Path(folder).absolute()), split=split).to_list() == rows
        assert list(tokpack.stream(folder, split, seed=None)) == rows


@pytest.mark.parametrize(
    "release, name", [case for case in cases(CHECKPOINTS) if not has_other_bytecode(case[1])]
)
def test_a_checkpoint_of_a_later_release_resumes(release, name):
    pinned_2.copy_pins()
    stream = LATER[release].streams()[name.partition(",")[0]]()
    stream.load_state_dict(stored(CHECKPOINTS, release)[name]["state"])
    assert pinned.next_rows(stream) == stored(CHECKPOINTS, release)[name]["rest"]


@pytest.mark.parametrize("release, name", cases("batches"))
def test_a_collator_gives_the_batch_of_a_later_release(release, name):
    pinned_2.copy_pins()
    recipe, collator = LATER[release].collators()[name]
    batch, pin = pinned_2.batch_of(name, recipe, collator), stored("batches", release)[name]
    new_keys = NEW_BATCH_KEYS - pin.keys() if isinstance(collator, tokpack.Collator) else ()
    assert {key: value for key, value in batch.items() if key not in new_keys} == pin


def test_a_loader_has_the_order_and_saves_the_states_of_the_third_release():
    pinned_2.copy_pins()
    assert pinned_3.loader_orders() == stored("loader-orders", 3)
    assert pinned_3.loader_states() == stored("loader-states", 3)


@pytest.mark.parametrize("name, settings", pinned_3.LOADERS.items())
def test_a_loaders_state_of_the_third_release_resumes(name, settings):
    loader, pin = (
        pinned_3.loader(PINS.parent / pinned_3.MAIN, **settings),
        stored("loader-states", 3)[name],
    )
    loader.load_state_dict(pin["state"])
    assert pinned.hash_of(list(loader)) == pin["rest"]


@pytest.mark.parametrize("release", RELEASES)
def test_public_names_keep_their_arguments_and_gain_only_optional_ones(release, monkeypatch):
    monkeypatch.delitem(pinned.MODULES, REMOVED_MODULE)
    today = pinned.public_names()
    for name, released in public("name", release).items():
        if name.startswith(f"{REMOVED_MODULE}."):
            continue
        arguments, released = today[name] or [], released or []
        released = [
            [key, kind, "None" if UNSET_SINCE_0_4.get((name, key)) == default else default]
            for key, kind, default in released
        ]
        by_place = [a for a in released if a[1] == "POSITIONAL_OR_KEYWORD"]
        assert arguments[: len(by_place)] == by_place, name
        assert [a for a in arguments if a in released or a[2] == "required"] == released, name


@pytest.mark.parametrize("release", RELEASES)
def test_options_keep_their_names_defaults_and_choices(release):
    today = pinned.public_options(declared_options())
    for taker, options in public("options", release).items():
        for name, (default, choices) in options.items():
            assert today[taker][name][0] == default, (taker, name)
            assert set(today[taker][name][1]) >= set(choices), (taker, name)


@pytest.mark.parametrize("release", RELEASES)
def test_commands_keep_their_flags(release):
    for command, flags in public("flags", release).items():
        # The first release's list has "--frame," for "--frame, --no-frame".
        flags = {flag.rstrip(",") for flag in flags}
        assert set(pinned.public_flags(help_text(command))) >= flags, command
