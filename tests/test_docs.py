"""Every example in the README, the docs and the docstrings runs, and so does examples/."""

import doctest
import importlib
import json
import math
import os
import re
import shlex
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from xxhash import xxh3_64_intdigest

import tokpack

from support import GPT2, ROOT, call_cli, call_script, run_python, write_jsonl

README = ROOT / "README.md"
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))
PRETRAINING = ROOT / "docs/guides/pretraining.md"
REFERENCE = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *GUIDES, *REFERENCE]
# A `console` block shows a command that sets up, tests or benchmarks the project, and is not run.
BLOCK = re.compile(
    r'^```(?P<language>python|pycon|sh|json|yaml|jinja)(?: title="(?P<title>[^"]+)")?\n'
    r"(?P<code>.*?)^```$(?:\n\n```text\n(?P<output>.*?)^```$)?",
    re.DOTALL | re.MULTILINE,
)
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(
        importlib.import_module,
        ["tokpack", "tokpack.builders", "tokpack.builders.synthetic", "tokpack.processors"],
    )
    for name in module.__all__
}


def run_doctest(text, name, names):
    test = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
    result = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(
        test, clear_globs=False
    )
    names |= test.globs
    assert result.attempted and not result.failed


def run_shell(code):
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", "-euc", code]
    return subprocess.run(command, check=True, env=env, stdout=subprocess.PIPE, text=True).stdout


def run_tokpack(command):
    """A process of its own would spend seconds on imports."""
    return call_cli(*shlex.split(command)[1:])


def check_output(code, shown):
    """A page may wrap lines, and `...` stands for any text. It leaves out nothing else."""
    printed = "".join(
        run_tokpack(command) if command.startswith("tokpack ") else run_shell(command)
        for command in code.replace("\\\n", "").splitlines()
    )
    flags = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    is_equal = doctest.OutputChecker().check_output(shown, printed, flags)
    assert is_equal, f"{code}printed:\n{printed}\nThe page shows:\n{shown}"


def is_plain(command):
    return bool(re.fullmatch(r"tokpack ([^'\"|<>$*&#;]|'[^']*')+", command))


def run_unchecked(code, _):
    """Plain `tokpack` commands need no shell, unless the block changes their surroundings."""
    if re.search(r"^(cd|export|source) ", code, re.MULTILINE):
        run_shell(code)
        return
    for are_plain, commands in groupby(code.replace("\\\n", "").splitlines(), is_plain):
        if are_plain:
            for command in commands:
                run_tokpack(command)
        else:
            run_shell("\n".join(commands))


def run_page(page, run_commands):
    """A page runs top to bottom. A titled block is a file, and text after a command is its output."""
    names = {"__name__": "page"}
    for language, title, code, output in BLOCK.findall(page.read_text()):
        if title:
            Path(title).write_text(code)
        elif language == "sh":
            run_commands(code, output)
        elif language == "pycon":
            run_doctest(code, page.name, names)
        elif language == "python":
            exec(code, names)
    return names


def follow(page, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    for folder in ("examples", "builders"):
        Path(folder).symlink_to(ROOT / folder)
    return run_page(page, check_output)


@pytest.mark.parametrize(
    "page", [page for page in (README, *GUIDES) if page != PRETRAINING], ids=lambda page: page.name
)
def test_a_guide_can_be_followed_and_shows_what_its_commands_print(page, monkeypatch):
    follow(page, monkeypatch)


def test_the_pretraining_guide_ends_with_the_bits_per_byte_of_each_parts_own_text(monkeypatch):
    names = follow(PRETRAINING, monkeypatch)
    torch, model = names["torch"], names["model"]
    tokenizer = names["transformers"].AutoTokenizer.from_pretrained(GPT2)
    pages = [line for p in Path("samples/web").iterdir() for line in p.read_text().splitlines()]
    sums = Path("samples/sums.csv").read_text().splitlines()[1:]
    parts = {
        "web": {json.loads(line)["text"] for line in pages},
        "code": {path.read_text() for path in Path("samples/code").iterdir()},
        "sums": {line.split(",")[1] for line in sums},
    }
    for part, texts in parts.items():
        held_out = [text for text in texts if xxh3_64_intdigest(text.encode()) < 0.02 * 2**64]
        losses = []
        for text in held_out:
            ids = [tokenizer.bos_token_id, *tokenizer.encode(text), tokenizer.eos_token_id]
            for piece in torch.tensor(ids).split(512):
                logits = model(piece[None]).logits[0, :-1].detach()
                losses += torch.nn.functional.cross_entropy(
                    logits, piece[1:], reduction="none"
                ).tolist()
        bits = sum(losses) / math.log(2) / len("".join(held_out).encode())
        assert names["scores"][part] == pytest.approx((sum(losses) / len(losses), bits), rel=1e-5)


@pytest.mark.parametrize("page", REFERENCE, ids=lambda page: page.name)
def test_a_reference_pages_examples_run(page):
    texts = list(topics.values())
    for part in range(2):
        write_jsonl(f"corpus/part-{part}.jsonl", texts[part::2])
    Path("builders").symlink_to(ROOT / "builders")
    run_page(page, run_unchecked)


@pytest.mark.parametrize("output", ["", "\n```text\n13 rows\n```", "\n```text\n12\n```"])
def test_a_guide_fails_if_its_output_is_missing_wrong_or_cut(output):
    Path("guide.md").write_text(f"```sh\necho 12 rows\n```\n{output}")
    with pytest.raises(AssertionError, match="printed:"):
        run_page(Path("guide.md"), check_output)


def linked_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    return {(page.parent / target).resolve() for target in targets}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    assert {path for path in linked_files(page) if not path.exists()} == set()


def anchors(page):
    """As GitHub makes them from the headings. A comment in a code block is no heading."""
    prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_anchors_lead_to_headings(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text())
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links
        if anchor not in anchors(page.parent / (target or page.name))
    ]
    assert broken == []


@pytest.mark.parametrize(
    "page", [p for p in REFERENCE if p.stem not in ("comparison", "speed")], ids=lambda p: p.name
)
def test_a_reference_page_opens_with_an_example(page):
    assert len(page.read_text().partition("```")[0].split()) < 90


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in GUIDES + REFERENCE} - linked_files(README) == set()


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_holds(name):
    run_doctest(PUBLIC[name].__doc__, name, {})


def test_the_docs_name_every_option():
    text = "".join(page.read_text() for page in PAGES)
    declared = {
        name for builder in tokpack.builders.BY_NAME.values() for name in builder.RECIPE.declared()
    }
    assert {name for name in declared if f"`{name}`" not in text} == set()


def test_the_demo_shows_a_row():
    assert (
        "The first row has 1024 ids: [50256,"
        in run_python(ROOT / "examples/demo.py", "demo").stdout
    )


def test_the_training_example_lowers_its_loss():
    pytest.importorskip("accelerate")
    first, last = map(float, re.findall(r"loss: ([\d.]+)", call_script(ROOT / "examples/train.py")))
    assert last < first - 1
