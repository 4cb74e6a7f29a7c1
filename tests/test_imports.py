import ast

import pytest

from tokpack.formats import FORMATS
from tokpack.recipes.registry import RECIPES

from support import ROOT, run_python, write_jsonl

# A package may import from itself and from those before it.
LAYERS = """
    core identity storage engines packing tokenizing formats sources documents chat mixing
    processors recipes output hub training vocab inspection hf builders api cli __init__ __main__
""".split()  # noqa: SIM905


def modules():
    """Each source file, the package that it is in, and its syntax tree."""
    for folder in ("src/tokpack", "builders", "processors"):
        for path in (ROOT / folder).rglob("*.py"):
            top = path.relative_to(ROOT / folder).parts[0].removesuffix(".py")
            yield path.name, top if "/" in folder else folder, ast.parse(path.read_text())


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((start + alias.name).split(".") for alias in node.names)


def test_imports_point_one_way():
    upward = [
        (name, target)
        for name, part, tree in modules()
        for target in imported(tree)
        if target[0] == "tokpack" and LAYERS.index(target[1]) > LAYERS.index(part)
    ]
    assert upward == []


def test_packing_knows_nothing_of_files_tokenizers_or_datasets():
    libraries = {t[0] for _, part, tree in modules() if part == "packing" for t in imported(tree)}
    assert "numpy" in libraries
    assert libraries.isdisjoint({"datasets", "fsspec", "tokenizers", "fastokens", "pathlib"})


def comparisons_with(names, packages=LAYERS):
    return [
        (name, node.lineno)
        for name, package, tree in modules()
        for node in ast.walk(tree)
        if package in packages
        and isinstance(node, ast.Compare | ast.MatchValue)
        and any(isinstance(n, ast.Constant) and n.value in [*names] for n in ast.walk(node))
    ]


def test_nothing_below_recipes_compares_the_name_of_a_builder():
    assert comparisons_with([*RECIPES, "export"], LAYERS[: LAYERS.index("recipes")]) == []


def test_no_code_compares_the_name_of_a_format():
    cards = "".join(path.read_text() for path in (ROOT / "dataset_cards").glob("*.jinja"))
    assert comparisons_with(FORMATS) == [] and not any(f'"{name}"' in cards for name in FORMATS)


@pytest.mark.parametrize(
    "code",
    [
        "tokpack.build('packed_text', 'a.jsonl', tokenizer={tiny!r}, out='out')",
        "tokpack.Collator(return_tensors='np')([dict(input_ids=[1], seq_lengths=[1])])",
    ],
)
def test_building_from_files_and_collating_do_not_import_datasets(tiny, code):
    write_jsonl("a.jsonl", ["1 2"])
    program = f"import sys, tokpack; {code.format(tiny=tiny)}; print('datasets' in sys.modules)"
    assert run_python("-c", program).stdout.split() == ["False"]
