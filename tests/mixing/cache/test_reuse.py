"""The token cache serves only what would be made again, and gives the rows of a build without it."""

import logging
import os
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mixing.cache.cached import shards
from mixing.mixed import pieces, write_part

import tokpack
from tokpack import TokpackError

from support import (
    EOS,
    SMOL,
    auto_tokenizer,
    folder_rows,
    numbers_tokenizer,
    write_jsonl,
    write_parquet,
)

VALUES = st.lists(
    st.sampled_from(["1 2 3", "4 " * 40, "", None, "5 </s> 6", 7]), min_size=4, max_size=40
)


@settings(max_examples=20)
@given(
    VALUES,
    st.integers(60, 2000),
    st.sampled_from([{}, {"max_docs": 13}, {"validation_docs": 5}, {"filters": "n>2"}]),
)
def test_a_plain_build_has_the_same_shards_and_warnings_with_the_cache(
    build, caplog, values, unit_bytes, options
):
    records = [{"text": value, "n": n} for n, value in enumerate([*values, "9"])]
    texts = [value if isinstance(value, str) else None for value in values]
    files = [
        write_jsonl("a.jsonl", [{"text": "8", "n": 9}, *records]),
        write_parquet("b.parquet", texts, 3, n=range(len(texts))),
        *(write_jsonl(f"small{n}.jsonl", records[n : n + 1]) for n in range(3)),
    ]
    options = options | {"data_files": files, "unit_bytes": unit_bytes, "on_bad_record": "skip"}
    results = []
    for cache in (None, "cache"):
        options |= {"token_cache": cache, "origins": True, "seq_len": 16}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tokpack.mixing.replay._CHUNK_TOKENS", 50)
            assert (build(**options) is None) == (cache is None)
        warnings = [r.message for r in caplog.records if r.levelno == logging.WARNING]
        # Only the cache can show which held-out documents are in train too.
        leaks = r"(; )?counted \d+ documents_also_in_train .*dedup=True\)"
        warnings = [re.sub(leaks, "", w).replace(": ; ", ": ") for w in warnings]
        warnings = [warning for warning in warnings if not warning.endswith("split: .")]
        results.append((shards("out"), tokpack.ledger("out"), warnings))
    assert results[0] == results[1]


def test_only_what_changed_is_tokenized_again(build, tiny):
    a, b, c = (write_part(n, [5] * 60) for n in range(3))
    assert build(mix={"a": a, "b": b}, share=1) == 2 * 540
    others = {"seq_len": 7, "seed": 3, "packing": "best_fit", "dedup": True, "unit_bytes": 900}
    mix = {"y": {"data_files": b, "share": 2}, "x": {"data_files": a, "share": 3}}
    assert build(mix=mix, validation_fraction=0.1, **others) == 0
    assert build(data_files=[b, c, a]) == 540
    Path("sub").mkdir()
    assert build(data_files=[a, write_jsonl("sub/d.jsonl", ["1"] * 20)]) == 40

    before = Path(a).stat()
    Path(a).write_text(Path(a).read_text().replace("7", "8"))
    os.utime(a, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert build(data_files=[a, b]) == 540 and pieces(folder_rows("out"))[0][-2] == 8
    numbers_tokenizer(size=101).save_pretrained("other")
    for change in (
        {"tokenizer": "other"},
        {"encoding": "latin-1"},
        {"filters": "text!=''"},
        {"doc_bos": True},
    ):
        assert build(data_files=b, **change) >= 540


@pytest.mark.parametrize(("cache", "tokenized"), [("cache", 0), (None, None)])
def test_a_plain_build_uses_what_stats_tokenized_if_the_cache_is_named(
    build, tiny, cache, tokenized
):
    options = {"data_files": write_part(0, [5] * 60), "seq_len": 20, "token_cache": cache}
    stats = tokpack.stats("packed_text", tokenizer=tiny, **options)["train"]
    assert build(**options) == tokenized
    assert stats.pop("length_percentiles") == {"50": 9, "90": 9, "99": 9, "100": 9}
    assert stats == tokpack.ledger("out")["train"]


SCRIPT = """
from pathlib import Path
from tokpack.builders import PackedText

class Mine(PackedText):
    def documents(self, path):
        yield from Path("own.txt").read_text().splitlines()
"""


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"token_cache": "cache"}])
def test_what_a_script_reads_by_itself_is_never_served_stale(tiny, caplog, options):
    Path("mine.py").write_text(SCRIPT)
    Path("own.txt").write_text("1 2\n" * 5)
    tokpack.stats("mine.py", tokenizer=tiny, **options)
    Path("own.txt").write_text("1 2\n" * 4 + "3 4\n")
    tokpack.build("mine.py", tokenizer=tiny, out="out", **options)
    assert sorted(pieces(folder_rows("out"))) == [[1, 2, EOS]] * 4 + [[3, 4, EOS]]
    caplog.clear()
    tokpack.build("mine.py", tokenizer=tiny, out="again", seq_len=9, **options)
    assert not options or "and tokenized 0" in caplog.text


@pytest.mark.parametrize("unit_bytes", [300, 10_000])
@pytest.mark.parametrize("filters", ["score>=1", "score not in 0", "typo>=1", "typo not in 0"])
def test_a_column_that_only_a_later_file_has_is_judged_alike_with_the_cache(
    build, caplog, filters, unit_bytes
):
    files = [write_part(0, [5] * 20), write_jsonl("b.jsonl", [{"text": "1 2", "score": 2}] * 20)]

    def result(**options):
        try:
            build(data_files=files, filters=filters, unit_bytes=unit_bytes, **options)
        except TokpackError as error:
            return str(error)
        return tokpack.ledger("out")["train"].get("filter_columns_not_found", 0)

    plain = result(token_cache=None)
    assert plain == result() == result(shuffle=True)
    expected = {"typo not in 0": 1, "typo>=1": plain if "'typo'" in str(plain) else None}
    assert plain == expected.get(filters, 0)


def test_another_chat_template_is_not_served_from_the_cache():
    path = write_jsonl("a.jsonl", [{"prompt": "Hi", "completion": "Hello"}])
    options = {"data_files": path, "tokenizer": SMOL, "shuffle": True, "split": "train"}
    for mark in ":=":
        template = "{% for m in messages %}{{ m.role + '@' + m.content + eos_token }}{% endfor %}"
        rows = tokpack.load_dataset(
            "packed_chat", chat_template=template.replace("@", mark), **options
        )
        assert auto_tokenizer(SMOL).decode(rows[0]["input_ids"]).startswith(f"user{mark}Hi")


def test_entries_that_hold_other_records_of_one_extent_are_told_apart(build):
    path = write_part(0, [0] * 5)
    for most in (2, 3):
        build(data_files=path, max_docs=most)
        assert len(pieces(folder_rows("out"))) == most
