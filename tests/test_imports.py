import ast

from support import ROOT

# A module may import from its own layer and from those before it.
LAYERS = [
    {
        "_errors",
        "_hashing",
        "_limits",
        "_shuffling",
        "_options",
        "_ledger",
        "_ragged",
        "_storage",
        "_workers",
        "_ray",
        "_datasets",
        "dataset_cards",
    },
    {"packing"},
    {"tokenizing"},
    {"sources", "_progress"},
    {"chat"},
    {"output"},
    {"processors"},
    {"builders", "inspection", "_collator"},
    {"_scripts", "_loading", "_building", "_exporting", "_verifying", "_selecting"},
    {"cli", "__init__", "__main__"},
]
LAYER_OF = {name: number for number, layer in enumerate(LAYERS) for name in layer}


def modules():
    """Each source file, the part of the package that it is in, and what it imports."""
    for folder in ("src/tokpack", "builders", "processors"):
        for path in (ROOT / folder).rglob("*.py"):
            part = (
                path.relative_to(ROOT / folder).parts[0].removesuffix(".py")
                if "/" in folder
                else folder
            )
            imported = set()
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    imported |= {start + alias.name for alias in node.names}
            yield path.name, part, imported


def test_imports_point_one_way():
    upward = [
        (name, target)
        for name, part, imported in modules()
        for target in imported
        if target.startswith("tokpack.") and LAYER_OF[target.split(".")[1]] > LAYER_OF[part]
    ]
    assert upward == []


def test_packing_knows_nothing_of_files_tokenizers_or_datasets():
    libraries = {
        target.split(".")[0]
        for _, part, imported in modules()
        if part == "packing"
        for target in imported
    }
    assert "numpy" in libraries and libraries.isdisjoint(
        {"datasets", "fsspec", "tokenizers", "fastokens", "pathlib"}
    )
