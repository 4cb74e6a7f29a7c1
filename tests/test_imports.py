import ast
import functools
import graphlib
import re

import pytest

import tokpack
from tokpack.formats import FORMATS
from tokpack.recipes.registry import RECIPES

from support import ROOT, run_python, write_jsonl

# A package may import from itself and from those before it.
LAYERS = """
    core storage engines datasets_internals identity packing tokenizing formats sources documents chat mixing
    processors training recipes planning output hub vocab inspection hf builders api cli __init__ __main__
""".split()  # noqa: SIM905


@functools.cache
def parsed(path):
    return ast.parse(path.read_text())


def modules():
    """Each source file, the package that it is in, and its syntax tree."""
    for folder in ("src/tokpack", "builders", "processors"):
        for path in (ROOT / folder).rglob("*.py"):
            top = path.relative_to(ROOT / folder).parts[0].removesuffix(".py")
            yield path.name, top if "/" in folder else folder, parsed(path)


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


def import_graph():
    """What each module imports, also inside a function or only for types."""
    trees = {}
    for folder, package in [
        ("src/tokpack", ""),
        ("builders", "builders"),
        ("processors", "processors"),
    ]:
        for path in (ROOT / folder).rglob("*.py"):
            names = ["tokpack", package, *path.relative_to(ROOT / folder).with_suffix("").parts]
            trees[".".join(n for n in names if n and n != "__init__")] = parsed(path)

    def module_of(names):
        return name if (name := ".".join(names)) in trees else ".".join(names[:-1])

    return {name: {*map(module_of, imported(tree))} & trees.keys() for name, tree in trees.items()}


def test_no_modules_import_each_other_in_a_circle():
    graph = import_graph()
    assert "tokpack.hf.scripts" in graph["tokpack.hf.recipes"]  # That import is inside a function.
    graphlib.TopologicalSorter(graph).prepare()


def test_no_statement_reads_an_attribute_only_for_its_effect():
    def is_unused(node):
        is_dropped = isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "_"
        return is_dropped or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Attribute))

    assert [(f, n.lineno) for f, _, tree in modules() for n in ast.walk(tree) if is_unused(n)] == []


def test_no_option_is_spelled_on_import():
    """It would keep the spelling of Python on the command line."""

    def run_on_import(node):
        yield node
        is_function = isinstance(node, ast.FunctionDef | ast.Lambda)
        for child in [node.args] if is_function else ast.iter_child_nodes(node):
            yield from run_on_import(child)

    assert [
        (name, node.lineno)
        for name, _, tree in modules()
        for node in run_on_import(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "named"
    ] == []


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


def test_the_architecture_page_names_what_the_code_has():
    page = (ROOT / "docs/architecture.md").read_text()
    table = re.findall(r"^\| (`[^|]*) \|", page.partition("## The tree")[2], re.MULTILINE)
    assert re.findall(r"\w+", " ".join(table))[::-1] == LAYERS[:-2]
    for line in page.splitlines():
        paths = re.findall(r"`(\w+/[\w/]+\.py)`", line)
        files = [ROOT / ("src/tokpack/" * (not (ROOT / p).exists()) + p) for p in paths]
        code = "".join(file.read_text() for file in files)
        if re.match(
            r"\| (\d+|fill|index|select|sample|fetch|record|find|stop|inherit|check|read|draw) \|",
            line,
        ):
            assert all(name in code for name in re.findall(r"`(\w+)`", line)), line


def test_a_plain_build_makes_no_cache_object(tiny, monkeypatch):
    monkeypatch.delattr("tokpack.mixing.cache.store.TokenCache.at")
    assert tokpack.build("packed_text", write_jsonl("a.jsonl", ["1 2"]), tokenizer=tiny, out="out")
    with pytest.raises(AttributeError):
        tokpack.build("packed_text", "a.jsonl", tokenizer=tiny, out="mixed", shuffle=True)
