"""Count the false and missed matches of `decontaminate` on public benchmarks.

    python scripts/check_decontamination.py --gsm8k FOLDER --mmlu FOLDER ...

Give any of these. Each stays under its makers' licence, so none is kept here.

    --gsm8k      grade_school_math/data of github.com/openai/grade-school-math (Cobbe et al., 2021)
    --mmlu       data/test of the archive that github.com/hendrycks/test links (Hendrycks et al., 2021)
    --humaneval  data/HumanEval.jsonl.gz of github.com/openai/human-eval (Chen et al., 2021)
    --cmmlu      data/test of github.com/haonan-li/CMMLU (Li et al., 2023)
    --cmrc       squad-style-data of github.com/ymcui/cmrc2018 (Cui et al., 2019), beside --cmmlu
    --xquad      xquad.th.json and others of github.com/google-deepmind/xquad (Artetxe et al., 2020)
    --amqa       train_data.json of github.com/semantic-systems/amharic-qa (Abedissa et al., 2023)
    --mbpp       mbpp/mbpp.jsonl of github.com/google-research/google-research (Austin et al., 2021)
    --math       the test problems of github.com/hendrycks/math (Hendrycks et al., 2021), as JSON Lines
    --corpus     a Parquet file whose column `text` holds no test question

Each case builds some documents against a benchmark's files as they are shipped, and sees which are
gone. Planted items should be, and unrelated text should not. A plain loop of the rule, which shares
no code with tokpack, must name the same documents: a false match is one that only tokpack skips, and
a missed match is one that only the loop does. The exit status is 1 if there is either.
"""

import argparse
import csv
import functools
import gzip
import json
import logging
import re
import string
import sysconfig
import tempfile
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq
import regex

import tokpack

TOKENIZERS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
CORPUS_DOCUMENTS = 2000
# In twelfths of a word, by the first word of a character's name.
WORD = 12
UNSPACED = dict.fromkeys(["CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA"], 8)
UNSPACED |= dict.fromkeys(["THAI", "LAO", "KHMER", "MYANMAR"], 3)


@functools.cache
def weight(character):
    return UNSPACED.get(unicodedata.name(character, "?").replace("-", " ").split()[0], WORD)


@functools.cache
def spaced(character):
    if unicodedata.category(character)[0] not in "LMN":
        return " "
    return character if weight(character) == WORD else f" {character} "


def words_of(text):
    text = regex.sub(r"\p{Default_Ignorable_Code_Point}", "", text).replace("´", "'")
    text = unicodedata.normalize("NFKC", text).casefold().replace("ı", "i").replace("i\u0307", "i")
    text, kept = re.sub("[’ʼ`]", "'", text), []
    for before, character, after in zip(f" {text}", text, f"{text[1:]} ", strict=False):
        digits = [each.isdecimal() for each in (before, after)]
        if character == "'" and not any(digits) and " " not in (spaced(before), spaced(after)):
            continue
        if not (character in ",." and all(digits)):
            kept.append(spaced(character))
    return tuple("".join(kept).split())


def unescaped(text):
    """The text, and what it becomes each time that JSON's escapes are read."""
    escape = r'(\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]'
    texts = [text]
    while (text := re.sub(escape, lambda found: json.loads(f'"{found[0]}"'), text)) != texts[-1]:
        texts.append(text)
    return texts


def runs_of(text, ngram):
    words = words_of(text)
    edges = [0, *accumulate(weight(word[0]) for word in words)]
    spans = [(start, bisect_left(edges, edge + ngram * WORD)) for start, edge in enumerate(edges)]
    spans += [(0, len(words))] * (8 * WORD <= edges[-1] < ngram * WORD)
    for start, stop in spans:
        distinct = {word for word in words[start:stop] if not word.isdecimal()}
        if stop <= len(words) and 2 * WORD * len(distinct) >= edges[stop] - edges[start]:
            yield words[start:stop]


def contaminated(records, documents, ngram=13):
    """The numbers of the documents, each a list of texts, that quote records, each a list of strings."""
    runs = {run for r in records for text in [*r, " ".join(r)] for run in runs_of(text, ngram)}
    sizes = defaultdict(set)
    for run in runs:
        sizes[run[0]].add(len(run))

    def quotes(words):
        return any(words[i : i + n] in runs for i, word in enumerate(words) for n in sizes[word])

    return [
        number
        for number, texts in enumerate(documents)
        if any(quotes(words_of(each)) for text in texts for each in unescaped(text))
    ]


class Benchmark(NamedTuple):
    name: str
    files: list[Path]
    records: list[list[str]]
    cases: dict[str, list[str]]  # Documents to train on.


def planted(texts):
    return [f"Seen on a forum today\n\n{text}\n\nReply below" for text in texts]


def wrapped(text):
    words = text.split()
    return "\n".join(" ".join(words[start : start + 8]) for start in range(0, len(words), 8))


def json_lines(data):
    return [list(json.loads(line).values()) for line in data.splitlines()]


def csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def with_choices(question, *choices):
    return "\n".join([question, *choices])


def paragraphs(path):
    """Those of a file in SQuAD's format, article by article."""
    articles = json.loads(path.read_bytes())["data"]
    return [[each["context"] for each in article["paragraphs"]] for article in articles]


def gsm8k(folder):
    test, train = (json_lines((folder / f"{s}.jsonl").read_bytes()) for s in ("test", "train"))
    forms = {
        "in lower case": str.lower,
        "with no punctuation": lambda text: text.translate(
            str.maketrans("", "", string.punctuation)
        ),
        "wrapped at eight words": wrapped,
    }
    cases = {"its training problems": ["\n".join(record) for record in train]}
    for name, form in forms.items():
        cases[f"its questions, {name}"] = planted(form(question) for question, _ in test)
    return Benchmark("GSM8K", [folder / "test.jsonl"], test, cases)


def mmlu(folder):
    files = sorted(folder.glob("*.csv"))
    rows = [row for file in files for row in csv_rows(file)]
    cases = {"its items, with their choices": planted(with_choices(*row[:5]) for row in rows)}
    return Benchmark("MMLU", files, rows, cases)


def humaneval(file):
    records = json_lines(gzip.decompress(file.read_bytes()))
    tabbed = planted(record[1].replace("    ", "\t") for record in records)
    results = [json.dumps({"file": "a.py", "content": record[1]}) for record in records]
    cases = {"its prompts, indented by tabs": tabbed, "its prompts, in JSON": results}
    return Benchmark("HumanEval", [file], records, cases | python_library())


def python_library():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return {"Python's library": [file.read_text("utf-8") for file in files]}


def respaced(text):
    """With spaces around the operators that had none, and with none after a comma."""
    return re.sub(r"\s*([-+*/=<>^%])\s*", r" \1 ", text).replace(", ", ",")


def strings_in(record):
    values = (each for value in record for each in (value if isinstance(value, list) else [value]))
    return [value for value in values if isinstance(value, str)]


def mbpp(file):
    items = list(map(json.loads, file.read_bytes().splitlines()))
    cases = {
        "its questions, in <p> tags": planted(f"<p>{item['text']}</p>" for item in items),
        "its code, spaced otherwise": planted(respaced(item["code"]) for item in items),
    }
    records = [strings_in(item.values()) for item in items]
    return Benchmark("MBPP", [file], records, cases | python_library())


def math(file, work):
    """Of every five problems one is the test, and two are text of the same kind."""
    items = list(map(json.loads, file.read_bytes().splitlines()))
    records = [[item["problem"]] for item in items]
    (work / "math.jsonl").write_text("\n".join(map(json.dumps, records[::5])))
    cases = {
        "its problems, with spaces around operators": planted(respaced(r[0]) for r in records[::5]),
        "other problems": [problem for (problem,) in records[1::5] + records[2::5]],
    }
    return Benchmark("A fifth of MATH", [work / "math.jsonl"], records[::5], cases)


def cmmlu(folder, cmrc):
    files = sorted(folder.glob("*.csv"))
    tables = list(map(csv_rows, files))
    items = [with_choices(*row[1:6]) for rows in tables for row in rows[1:]]
    cases = {"its items, with their choices": planted(items)}
    cases["the same, in JSON with escapes"] = [json.dumps({"content": item}) for item in items]
    if cmrc:
        articles = [each for file in sorted(cmrc.glob("*.json")) for each in paragraphs(file)]
        cases["Chinese Wikipedia"] = [text for article in articles for text in article]
    return Benchmark("CMMLU", files, [row for rows in tables for row in rows], cases)


def halved(file, work):
    """Half of its articles are the test, and the others are text of the same kind."""
    articles, half = paragraphs(file), work / file.name
    test, other = ([text for each in articles[half::2] for text in each] for half in (0, 1))
    half.write_text(json.dumps({"data": [{"context": text} for text in test]}))
    parts = [text[20:170] for text in test]
    capitals = (text.replace("i", "İ") if ".tr." in file.name else text for text in parts)
    cases = {
        "150 characters of each paragraph": planted(parts),
        "the same, in capitals and with other spaces": planted(
            re.sub("[ ፡]+", "\u00a0", text.upper()) for text in capitals
        ),
        "the other half": other,
    }
    return Benchmark(f"Half of {file.name}", [half], [test], cases)


def skipped_by_tokpack(files, documents, tokenizer, work):
    lines = [json.dumps({"text": text}) for text in [*documents, "A build needs a row."]]
    (work / "train.jsonl").write_text("\n".join(lines))
    options = {"tokenizer": tokenizer, "token_cache": work / "cache", "origins": True}
    options |= {"out": work / "out", "overwrite": True}
    tokpack.build("packed_text", work / "train.jsonl", decontaminate=files, **options)
    rows = pq.read_table(work / "out/data", columns=["doc_record"])["doc_record"].to_pylist()
    return set(range(len(documents))).difference(*rows)


def check(benchmark, tokenizers, work):
    """Print a line for each case, and return the number of wrong matches."""
    documents = [text for texts in benchmark.cases.values() for text in texts]
    expected = set(contaminated(benchmark.records, [[text] for text in documents]))
    wrong = 0
    for tokenizer in tokenizers:
        found, start = skipped_by_tokpack(benchmark.files, documents, tokenizer, work), 0
        for case, texts in benchmark.cases.items():
            own, start = set(range(start, start + len(texts))), start + len(texts)
            counts = [own, own & found, own & found - expected, own & expected - found]
            cells = [benchmark.name, case, tokenizer, *(f"{len(some):,}" for some in counts)]
            print(f"| {' | '.join(cells)} |", flush=True)
        wrong += len(found ^ expected)
    return wrong


def main(words=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("gsm8k", "mmlu", "humaneval", "cmmlu", "cmrc", "amqa", "mbpp", "math", "corpus"):
        parser.add_argument(f"--{name}", type=Path)
    parser.add_argument("--xquad", type=Path, nargs="+", default=[])
    parser.add_argument("--tokenizers", nargs="+", default=TOKENIZERS)
    given = parser.parse_args(words)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        readers = [
            (gsm8k, given.gsm8k),
            (mmlu, given.mmlu),
            (humaneval, given.humaneval),
            (functools.partial(cmmlu, cmrc=given.cmrc), given.cmmlu),
            (mbpp, given.mbpp),
            (functools.partial(math, work=work), given.math),
            *((functools.partial(halved, work=work), path) for path in [*given.xquad, given.amqa]),
        ]
        if not (benchmarks := [read(path) for read, path in readers if path]):
            parser.error("give at least one benchmark")
        if given.corpus:
            texts = pq.read_table(given.corpus)["text"][:CORPUS_DOCUMENTS].to_pylist()
            for benchmark in benchmarks:
                benchmark.cases["the corpus"] = list(filter(None, texts))
        print("| Test | Training text | Tokenizer | Documents | Skipped | False | Missed |")
        print("| --- | --- | --- | ---: | ---: | ---: | ---: |")
        return int(sum(check(each, given.tokenizers, work) for each in benchmarks) > 0)


if __name__ == "__main__":
    logging.getLogger("tokpack").setLevel(logging.ERROR)
    raise SystemExit(main())
