import gzip
import io
import json
import random
import re
import shlex
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hub.reading import CARD, parquet
from hub.routes import READ_TOKEN
from hub.server import CUT, DROP, Fault

import tokpack
from tokpack import TokpackError

from support import BOS, EOS, IN_TERMINAL, flat, folder_files, folder_rows, write_parquet

pytest_plugins = ["hub.client"]

OWT_COMMIT = "b4325f019c648b1641a1784748667e8b74e5e064"


@pytest.mark.parametrize("streaming", [False, True])
def test_a_config_is_read_at_its_revision(hub, ids, streaming):
    files = {
        "news/train-0.parquet": ["1 2"],
        "news/test-0.parquet": ["3"],
        "books/a.parquet": ["4"],
    }
    texts = hub.create("me/texts", {"README.md": CARD} | {p: parquet(t) for p, t in files.items()})
    old = texts.branches["v1"] = texts.branches["main"]
    news = {"dataset": "me/texts", "dataset_config": "news", "streaming": streaming}
    first = {"train": [[1, 2, EOS]], "test": [[3, EOS]]}
    assert ids(**news) == first

    texts.commit({"news/train-0.parquet": parquet(["5 6"])})
    assert ids(**news)["train"] == [[5, 6, EOS]]
    assert ids(**news, dataset_revision="v1") == ids(**news, dataset_revision=old) == first
    assert ids(**news | {"dataset_config": "books"}) == {"train": [[4, EOS]]}


def test_a_build_from_a_private_dataset_records_the_commit_and_no_token(hub, client, tiny):
    lines = b"".join(b'{"text": "%d"}\n' % i for i in range(40))
    texts = hub.create("me/private", {"train.jsonl.gz": gzip.compress(lines)}, private=True)
    options = {"dataset": "me/private", "tokenizer": tiny, "seq_len": 8, "token": "dummy-read"}
    provenance = client("tokpack.build('packed_text', out='out', **options)", options=options)
    commit = texts.branches["main"]
    assert provenance["hub"] == {"dataset": "me/private", "config": None, "revision": commit}
    assert commit in provenance["command"] and "dummy" not in json.dumps(provenance)
    assert flat(row["input_ids"] for row in folder_rows("out")) == flat([i, EOS] for i in range(40))
    with pytest.raises(TokpackError, match="no such repository, or it is private.*hf auth login"):
        client("tokpack.load_dataset('packed_text', **options)", options=options | {"token": False})


def test_openwebtext_with_no_input_reads_its_pinned_commit(hub, client, tiny):
    texts = [f"{i % 89} {i % 7}" for i in range(102_500)]
    card = b"---\nconfigs:\n- config_name: plain_text\n  data_files:\n  - split: train\n    path: plain_text/train-*\n  default: true\n---\n"
    shards = {
        f"plain_text/train-0000{n}-of-00002.parquet": parquet(part)
        for n, part in enumerate([texts[:1700], texts[1700:]])
    }
    repository = hub.create("Skylion007/openwebtext")
    repository.commit({"README.md": card} | shards, commit=OWT_COMMIT)
    repository.commit(dict.fromkeys(shards, parquet(["9 9 9"])))

    provenance = client(
        "tokpack.build('openwebtext', tokenizer=tiny, out='out', workers=2)", tiny=tiny
    )
    assert provenance["hub"]["revision"] == OWT_COMMIT
    documents = {name: split["ledger"]["documents"] for name, split in provenance["splits"].items()}
    assert documents == {"train": 2500, "validation": 100_000}
    local = write_parquet("a.parquet", texts)
    tokpack.build("openwebtext", local, tokenizer=tiny, validation_docs=100_000, out="local")
    assert all(folder_rows("out", split) == folder_rows("local", split) for split in documents)
    assert folder_rows("out")[0]["input_ids"][:7] == [BOS, 0, 0, EOS, 1, 1, EOS]
    load = "list(tokpack.load_dataset('openwebtext', tokenizer=tiny, split='train', streaming=streaming))"
    for streaming in (False, True):
        assert client(load, tiny=tiny, streaming=streaming) == folder_rows("out")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": "me/nothing"}, "there is no such repository"),
        ({"dataset_revision": "v9"}, "there is no such revision"),
        ({"dataset_config": "poems"}, "'poems' not found.*'news', 'books'"),
        ({}, "Config name is missing.*'news', 'books'"),
        ({"dataset": "me/script"}, "is a loading script, and tokpack runs none"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause(hub, ids, options, message):
    paths = ["news/train-0.parquet", "news/test-0.parquet", "books/a.parquet"]
    hub.create("me/two", {"README.md": CARD} | dict.fromkeys(paths, parquet(["1"])))
    hub.create("me/script", {"script.py": b"raise SystemExit"})
    with pytest.raises(TokpackError, match=rf"\A.*{message}.*\Z"):
        ids(**{"dataset": "me/two"} | options)


def eighty_files(hub):
    files = {f"data/train-{n:05d}-of-00080.parquet": parquet([f"{n}"]) for n in range(80)}
    return hub.create("me/eighty", files)


@pytest.mark.parametrize(
    "source", [{"dataset": "me/eighty"}, {"data_files": "hf://datasets/me/eighty/data/*.parquet"}]
)
def test_80_files_cost_a_few_api_calls_whatever_the_workers(hub, build, ids, source):
    eighty_files(hub)
    build(**source, workers=2, unit_bytes=500)
    assert 2 <= hub.calls["api"] <= 3 and tokpack.ledger("out")["train"]["documents"] == 80
    eighty_files(hub), hub.count_anew()
    hub.limits.page = 30
    assert ids(**source, streaming=True)["train"] == [[n, EOS] for n in range(80)]
    assert 4 <= hub.calls["api"] <= 5


def test_a_worker_that_starts_afresh_makes_no_api_call(hub, client, tiny):
    eighty_files(hub)
    Path("spawn.py").write_text(
        "import tokpack, tokpack.engines.local\n"
        "if __name__ == '__main__':\n"
        "    tokpack.engines.local._START_METHOD = 'spawn'\n"
        f"    tokpack.build('packed_text', 'hf://datasets/me/eighty/data', tokenizer={tiny!r},"
        " out='out', workers=2, unit_bytes=500)\n"
    )
    client.shell("python spawn.py")
    assert hub.calls["api"] <= 3 and tokpack.ledger("out")["train"]["documents"] == 80


def test_a_stamp_is_of_the_size_and_the_blob_as_in_the_release(hub, build):
    hub.create("me/one", {"a.jsonl": b'{"text": "1 2"}\n'})
    provenance = build(dataset="me/one")
    assert provenance["sources"] == {
        "train": [{"name": "a.jsonl", "size": 16, "fingerprint": "4855f3ad4face70d"}]
    }


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_file_that_many_units_read_is_downloaded_once(hub, build, kind):
    draw = random.Random(0)
    table = pa.table(
        {"text": ["1 2"] * 600, "id": [draw.randbytes(2000).hex() for _ in range(600)]}
    )
    if kind == "parquet":
        pq.write_table(table, "a.parquet")
    else:
        Path("a.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    data, options = Path(f"a.{kind}").read_bytes(), {"unit_bytes": 300_000, "validation_docs": 9}
    hub.create("me/large", {f"a.{kind}": data})
    provenance = build(dataset="me/large", workers=2, **options)
    assert len(provenance["splits"]["train"]["shards"]) >= 7
    assert len(data) / 100 < hub.bytes_out <= len(data)
    build(data_files=f"a.{kind}", out="local", **options)
    assert folder_files("out/data") == folder_files("local/data")


@pytest.mark.parametrize("answer", [429, 503, DROP, CUT])
def test_a_passing_fault_at_each_step_is_outlasted(hub, ids, answer):
    hub.create("me/one", {"README.md": b"Texts.", "a.parquet": parquet(["1 2"])})
    steps = ["GET .*/revision/", "GET .*/tree/", "GET .*README", "GET .*parquet"]
    hub.faults += [Fault(step, answer) for step in steps]
    assert ids(dataset="me/one") == {"train": [[1, 2, EOS]]}
    assert not any(fault.times for fault in hub.faults)


@pytest.mark.parametrize("step", ["GET .*/revision/", "GET .*/tree/", "GET .*parquet"])
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (429, "answered 429, a fault. That is its rate limit: try again later.*TOKPACK_HUB_WAIT"),
        (503, "answered 503, a fault. Try again later"),
        (403, "answered 403, a fault. Check what your token and your account are allowed"),
        (DROP, "the connection to the Hub failed .* Try again later"),
    ],
)
def test_a_lasting_fault_is_named(hub, client, build, step, answer, message):
    hub.create("me/one", {"a.parquet": parquet(["1 2"])})
    hub.faults.append(Fault(step, answer, times=100))
    client.patience = 0
    for source in ({"dataset": "me/one"}, {"data_files": "hf://datasets/me/one/*.parquet"}):
        with pytest.raises(TokpackError, match=rf"\ACannot read hf://datasets/me/one.*{message}"):
            build(**source)


def test_a_wait_longer_than_the_patience_is_not_begun(hub, build):
    hub.create("me/one", {"a.parquet": parquet(["1 2"])})
    hub.limits.api, hub.limits.window = (1, 1), 7200
    message = r"try again in 120 min\. A token raises the limit\. To wait longer than 65 min"
    with pytest.raises(TokpackError, match=message):
        build(dataset="me/one", token=False)
    assert hub.statuses[429] == 1


def test_a_wait_is_as_long_as_asked_and_shows_on_the_progress_line(hub, client, tiny):
    hub.create("me/two", {f"{name}.jsonl": b'{"text": "1 2"}' for name in "ab"})
    hub.limits.api, hub.limits.window = (1, 1), 0.5
    hub.faults.append(Fault("GET .*b.jsonl", 429, retry_after=1))
    command = f"tokpack build packed_text hf://datasets/me/two --tokenizer {tiny} --out out"
    words = shlex.join([*IN_TERMINAL, *f"{command} --workers 2 --unit-bytes 15".split()])
    terminal = {"TERM": "xterm", "COLUMNS": "150", "HF_DATASETS_DISABLE_PROGRESS_BARS": ""}
    shown = client.shell(f"{words} < /dev/null", **terminal).stdout
    assert "Waiting 2 s: the Hub's rate limit. tokpack gives up after 65 min." in shown
    assert re.search(r"Building [^\r\n]*waiting 1 s: the Hub's rate limit", shown)
    assert hub.statuses[429] == 2


@pytest.mark.parametrize(("token", "remedy"), [(False, "hf auth login"), (READ_TOKEN, "its owner")])
def test_a_gated_dataset_names_its_gate(hub, build, token, remedy):
    hub.create("me/gated", {"a.parquet": parquet(["1 2"])}).gated = True
    with pytest.raises(TokpackError, match=rf"it is gated \(.*accept its terms\).*{remedy}"):
        build(dataset="me/gated", token=token)


def test_a_tokenizer_download_names_a_limit_as_the_cause(hub, client):
    hub.faults.append(Fault("HEAD /me/tokenizer/", 429, times=100))
    client.patience = 0
    with pytest.raises(TokpackError, match="did not give it: the Hub answered 429.*its rate limit"):
        client(
            "tokpack.build('packed_text', path, tokenizer='me/tokenizer', out='out')",
            path=write_parquet("a.parquet", ["1"]),
        )


def with_card(hub, name, data, settings):
    card = f"---\nconfigs:\n- {{config_name: default, data_files: {name}, {settings}}}\n---\n"
    return hub.create("me/card", {name: data, "README.md": card.encode()})


TEXT = b"1 2\r\n3\n\n\n\n4\n\n\n5 6\n"
RECORDS = """[
    [record["text"] for record in datasets.load_dataset("me/card", split="train")],
    [
        block.parse(item)["text"]
        for source in tokpack.sources.inputs.InputOptions(dataset="me/card").find()
        for block in source.read(0, source.size, tokpack.sources.columns.Columns(("text",), ""))
        for item in block.items
    ],
]"""


@pytest.mark.parametrize(
    ("name", "data", "settings"),
    [
        ("a.txt", TEXT, ""),
        ("a.txt", TEXT + b"7", "keep_linebreaks: true"),
        ("a.txt", TEXT, "sample_by: paragraph"),
        ("a.txt", TEXT, "sample_by: document"),
        ("a.csv", b"text\ncaf\xe9\n", "encoding: latin-1"),
        ("a.csv", b"id:text\n1:a,b\n2:c", "sep: ':'"),
        ("a.tsv", b'id\ttext\n1\t"a\n2\tb"', "quoting: 3"),
    ],
)
def test_a_cards_settings_give_the_records_of_stock_datasets(hub, client, name, data, settings):
    with_card(hub, name, data, settings)
    client("bool(__import__('tokpack.sources.inputs'))")
    stock, ours = client(RECORDS)
    assert ours == stock and ours


def test_a_changed_card_is_a_changed_input_and_the_users_option_wins(hub, ids, build):
    with_card(hub, "a.txt", b"1\n2\n\n3", "")
    assert ids(dataset="me/card")["train"] == [[1, EOS], [2, EOS], [3, EOS]]
    assert ids(dataset="me/card", input_format="text")["train"] == [[1, 2, 3, EOS]]
    assert ids(dataset="me/card", doc_separator="2")["train"] == [[1, EOS], [3, EOS]]
    build(dataset="me/card")
    with_card(hub, "a.txt", b"1\n2\n\n3", "sample_by: paragraph")
    with pytest.raises(TokpackError, match="changed"):
        build(dataset="me/card")


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.jsonl", '{"text": "1"}')
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "settings", "message"),
    [
        ("a.parquet", parquet(["1", "2"]), "filters: [[text, '==', '1']]", "setting filters"),
        ("a.parquet", parquet(["1", "2"]), "columns: [text]", "setting columns"),
        ("a.csv", b"text\n1", "names: [text]", "setting names"),
        ("a.csv", b"text\n1", "column_names: [text]", "setting names"),
        ("a.csv", b"text\n1", "skiprows: 1", "setting skiprows"),
        ("a.json", b'{"text": "1", "data": [{"text": "2"}]}', "field: data", "setting field"),
        ("a.zip", zipped(), "", "zip archives, such as 'a.zip'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_is_not_obeyed_is_refused_by_name(hub, ids, name, data, settings, message):
    with_card(hub, name, data, settings)
    with pytest.raises(TokpackError, match=f"{message}.*datasets.load_dataset"):
        ids(dataset="me/card")


def test_a_card_cannot_name_a_file_of_this_machine(hub, ids):
    path = Path(write_parquet("mine.parquet", ["1"])).resolve()
    hub.create(
        "me/card",
        {"README.md": CARD.replace(b"books/*", bytes(path))}
        | {f"news/{split}-0.parquet": parquet(["1"]) for split in ("train", "test")},
    )
    with pytest.raises(TokpackError, match="on this machine and not in the repository"):
        ids(dataset="me/card", dataset_config="books")
