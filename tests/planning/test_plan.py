"""A recipe is only options, and a plan is a value that is made from it."""

import dataclasses
import pickle

import pytest

import tokpack
from tokpack import TokpackError
from tokpack.builders import PackedText
from tokpack.core.ledger import Ledger
from tokpack.engines.engine import Engine
from tokpack.hf.recipes import open_recipe
from tokpack.planning.plan import make_plan
from tokpack.planning.resolving import resolve
from tokpack.recipes.registry import RECIPES
from tokpack.sources.inputs import InputOptions

from support import SMOL, write_jsonl

CHAT = {"prompt": "Hi", "completion": "Hello", "text": "1 2 3"}
RECIPES_TO_TRY = [
    ("openwebtext", {"data_files": "a.jsonl", "seq_len": 4}),
    ("packed_text", {"data_files": "a.jsonl"}),
    ("packed_text", {"mix": {"a": "a.jsonl"}, "decontaminate": "test.jsonl", "dedup": True}),
    ("packed_chat", {"data_files": "a.jsonl", "keep_columns": "text", "packing": "none"}),
]


def recipe_of(builder, keywords):
    return RECIPES[builder].from_keywords({"tokenizer": SMOL} | keywords)


def state_of(value):
    """All that options hold, through their groups and parts."""
    if isinstance(value, list):
        return list(map(state_of, value))
    is_ours = dataclasses.is_dataclass(value)
    return {name: state_of(item) for name, item in vars(value).items()} if is_ours else value


@pytest.fixture
def files():
    write_jsonl("a.jsonl", [CHAT] * 3)
    write_jsonl("test.jsonl", ["a b c d e f g h i j k l m n"])


@pytest.mark.parametrize(("builder", "keywords"), RECIPES_TO_TRY)
def test_making_a_recipe_reads_no_input(builder, keywords):
    recipe = recipe_of(builder, keywords | {"tokenizer": "./nowhere"})
    with pytest.raises(TokpackError, match="No file matches 'a.jsonl'"):
        resolve(recipe, open_recipe)


@pytest.mark.parametrize(("builder", "keywords"), RECIPES_TO_TRY)
def test_planning_and_reading_leave_the_recipe_as_it_was(files, builder, keywords):
    recipe = recipe_of(builder, keywords)
    before = state_of(recipe)
    plan = make_plan(resolve(recipe, open_recipe), Engine(workers=1))
    maker, (unit,) = pickle.loads(pickle.dumps(plan.maker)), plan.all_units
    assert sum(map(len, maker.rows(unit, Ledger()))) > 0
    assert state_of(recipe) == before
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.units = {}


def test_a_build_looks_for_its_input_once(files, tiny, monkeypatch):
    found, find = [], InputOptions.find
    monkeypatch.setattr(InputOptions, "find", lambda self: found.append(self) or find(self))
    preset = type("Preset", (PackedText,), {"seq_len": 8})
    for number, builder in enumerate(["packed_text", preset]):
        tokpack.build(builder, "a.jsonl", tokenizer=tiny, out=f"out{number}")
        tokpack.load_dataset(builder, data_files="a.jsonl", tokenizer=tiny)
    assert len(found) == 4
