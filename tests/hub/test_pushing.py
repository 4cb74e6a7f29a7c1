"""What a push leaves in a repository, and who can load it."""

import json
import os
import re
from pathlib import Path

import pytest
from hub.pushed import COMMIT, card_of, pushed_files, shown
from hub.routes import sha256

import tokpack
from tokpack import TokpackError
from tokpack.output.card import split_card

from support import ROOT, folder_files, folder_rows

pytest_plugins = ["hub.client"]

# The steps of its `load_dataset`, without the look for prepared rows in Google's storage.
LOAD_IN_2_18 = """
import datasets, sys
builder = datasets.load_dataset_builder(sys.argv[1], "short")
builder.download_and_prepare(try_from_hf_gcs=False)
print(datasets.__version__, builder.as_dataset("train").to_list())
"""


def test_stock_datasets_loads_what_was_pushed(hub, client, repo, build, push, load):
    build(validation_docs=9)
    commit = push()
    assert commit == hub.repositories[repo].branches["main"]
    assert shown(hub.repositories[repo].files()) == pushed_files("out")
    rows = {split: folder_rows("out", split) for split in ("train", "validation")}
    assert load() == load(streaming=True) == rows and all(rows.values())
    assert client("tokpack.verify(repo)", repo=repo) == tokpack.verify("out")
    assert client("tokpack.ledger(repo)", repo=repo) == tokpack.ledger("out")

    hub.forget()
    assert push() == commit and not [r for r in hub.requests if re.match(f"PUT|{COMMIT}", r)]

    path, data = next(iter(folder_files("out/data").items()))
    hub.repositories[repo].commit({f"data/{path}": data[:50] + bytes([data[50] ^ 1]) + data[51:]})
    with pytest.raises(TokpackError, match=f"{repo}/data/{path} does not have the listed checksum"):
        client("tokpack.verify(repo)", repo=repo)


def test_datasets_2_18_loads_a_named_config(client, repo, build, push):
    if "TOKPACK_TEST_DATASETS_2_18" not in os.environ:
        pytest.skip("datasets 2.18 is not installed; `make test` installs it")
    build(), build("short", seq_len=8), push(), push("short", config="short")
    Path("load.py").write_text(LOAD_IN_2_18)
    path = os.pathsep.join([os.environ["TOKPACK_TEST_DATASETS_2_18"], client.env["PYTHONPATH"]])
    result = client.shell(
        f"python load.py {repo}", PYTHONPATH=path, HF_HOME=str(Path("hf").resolve())
    )
    assert result.stdout == f"2.18.0 {folder_rows('short')}\n"


@pytest.mark.parametrize(("first", "second"), [("default", "short"), ("short", "default")])
def test_one_commit_replaces_one_config_and_nothing_else(
    hub, client, repo, build, push, load, first, second
):
    prefix = {"default": "", "short": "short/"}
    build(), build("other", seq_len=8)
    push(config=first), push("other", config=second)
    repository = hub.repositories[repo]
    repository.commit(
        {"notes.txt": b"mine", f"{prefix[first]}data/.keep": b"", "short/a.png": b"a"}
    )
    before, commits = repository.files(), len(repository.commits)

    assert len(build(documents=30, seq_len=12)) == 2
    push(config=first)
    after = repository.files()
    assert len(repository.commits) == commits + 1
    assert sorted(before.keys() - after.keys()) == [
        f"{prefix[first]}_manifest/train-00002.pieces",
        *(f"{prefix[first]}data/train-0000{n}-of-00003.parquet" for n in range(3)),
    ]
    assert {path for path in before.keys() & after.keys() if before[path] != after[path]} == {
        "README.md",
        f"{prefix[first]}provenance.json",
        f".tokpack-cards/{first}.md",
        *(f"{prefix[first]}_manifest/train-0000{n}.pieces" for n in range(2)),
    }
    for config, folder in ((first, "out"), (second, "other")):
        assert load(config) == load(config, streaming=True) == {"train": folder_rows(folder)}
        verified = client("tokpack.verify(repo, config=config)", repo=repo, config=config)
        assert verified == tokpack.verify(folder)
    titles = re.findall(r"# Packed text in rows of (\d+)", after["README.md"].decode())
    assert titles == (["12", "8"] if first == "default" else ["8", "12"])
    with pytest.raises(TokpackError, match=r"no tokpack config 'long'.*'default', 'short'"):
        client("tokpack.verify(repo, config='long')", repo=repo)


@pytest.mark.parametrize("config", ["default", "short"])
def test_edits_in_the_folder_and_on_the_hub_are_kept(hub, repo, build, push, config):
    build(), push(config=config)
    repository, card = hub.repositories[repo], Path("out/README.md")
    on_hub = (
        repository.files()["README.md"]
        .decode()
        .replace("## Ledger\n", "## Ledger\n\nFrom the Hub.\n")
    )
    repository.commit({"README.md": on_hub.replace("---\n", "---\nlanguage: en\n", 1).encode()})
    card.write_text(card.read_text() + "\nFrom the folder.\n")
    build(seq_len=12, license="mit")
    assert push(config=config) == push(config=config)
    metadata, text = split_card(repository.files()["README.md"].decode())
    assert (metadata["language"], metadata["license"]) == ("en", "mit")
    assert text.count("From the Hub.") == text.count("From the folder.") == 1
    assert "rows of 12 tokens" in text and "rows of 16 tokens" not in text


@pytest.mark.parametrize("config", ["default", "short"])
def test_stock_push_to_hub_works_and_a_push_replaces_its_shards(
    hub, client, repo, tiny, build, push, load, config
):
    build(unit_bytes=2**20)
    rows = "tokpack.load_dataset('packed_text', data_files='a.jsonl', tokenizer=tiny, seq_len=16)"
    client(f"{rows}.push_to_hub(repo, config)", repo=repo, tiny=tiny, config=config)
    client(f"{rows}['train'].push_to_hub(repo, 'kept')", repo=repo, tiny=tiny)
    stock = {"train": folder_rows("out")}
    assert load(config) == stock

    build(seq_len=8), push(config=config)
    assert load(config) == {"train": folder_rows("out")} and load("kept") == stock
    assert sum(path.endswith(".parquet") for path in hub.repositories[repo].files()) == 3 + 1


def test_a_processors_file_at_the_root_comes_and_goes_with_its_config(hub, repo, build, push):
    build()
    provenance = json.loads(Path("out/provenance.json").read_text())
    provenance["files"].append({"path": "schema.json", "bytes": 2, "sha256": sha256(b"{}")})
    Path("out/provenance.json").write_text(json.dumps(provenance))
    Path("out/schema.json").write_text("{}")
    repository = hub.create(repo, {"schema.json": b"mine"})
    with pytest.raises(TokpackError, match="not this config's .*schema.json"):
        push()
    repository.commit({"schema.json": None})
    assert push() == push() and repository.files()["schema.json"] == b"{}"
    build("plain"), push("plain")
    assert shown(repository.files()) == pushed_files("plain")


def test_a_private_branch_is_made_and_a_public_repository_is_refused(hub, repo, build, push, load):
    build(), push(private=True, revision="try/one")
    repository = hub.repositories[repo]
    assert repository.private and shown(repository.files()) == {}
    assert load(revision="try/one") == {"train": folder_rows("out")}
    repository.private = False
    build(seq_len=8), hub.forget()
    with pytest.raises(TokpackError, match="exists and is public, so nothing was sent"):
        push(private=True)
    assert not hub.stored


def test_a_bare_name_goes_to_the_user_and_a_missing_card_is_made(hub, repo, build, push):
    build()
    files = pushed_files("out")
    Path("out/README.md").unlink()
    push(repo=repo.removeprefix("me/"))
    assert shown(hub.repositories[repo].files()) == files


def test_a_small_file_can_still_be_written_to_a_repository(hub, client, repo):
    """As `VocabMap.save` does."""
    hub.create(repo, {"old.txt": b"a"})
    folder = (
        f"__import__('tokpack.storage.folder').storage.folder.Folder.at('hf://datasets/{repo}')"
    )
    steps = "f.read('old.txt'), f.remove('old.txt'), f.write('new.txt', b'b'), f.read('new.txt')"
    assert client(f"[({steps}) for f in [{folder}]]")[0][-1] == "b'b'"
    assert shown(hub.repositories[repo].files()) == {"new.txt": b"b"}


def test_the_command_gives_the_commit_as_json(hub, client, repo, build):
    build()
    printed = json.loads(client.shell(f"tokpack push out {repo} --json").stdout)
    assert printed == {"commit": hub.repositories[repo].branches["main"]}


def test_the_commands_in_the_docs_run(hub, client, build):
    build("rows"), build("chat", seq_len=8)
    texts = hub.create("me/texts")
    texts.commit({"README.md": card_of("news", "a.jsonl"), "a.jsonl": b'{"text": "1 2"}'}, "v1")
    pages = (ROOT / "README.md").read_text() + (ROOT / "docs/hub.md").read_text()
    commands = dict.fromkeys(re.findall(r"^\$ (.*)", pages, re.MULTILINE))
    output = client.shell("\n".join(commands)).stdout
    assert hub.repositories["me/rows"].branches["main"] in output and "Row 0 of train" in output
    assert hub.repositories["me/drafts"].private
    assert folder_rows("news")[0]["input_ids"][:3] == [1, 2, 99]


def test_a_dataset_dict_is_pushed_as_it_is(client, repo, build, load, tiny):
    build(validation_docs=9)
    options = {"data_files": "a.jsonl", "tokenizer": tiny, "seq_len": 16, "unit_bytes": 700}
    code = "tokpack.push(tokpack.load_dataset('packed_text', validation_docs=9, **options), repo)"
    client(code, repo=repo, options=options)
    assert load() == {split: folder_rows("out", split) for split in ("train", "validation")}


def test_a_push_says_when_it_replaces_other_rows_and_where_they_remain(hub, client, repo, build):
    build(), build("other", seq_len=8)
    assert "replaced" not in client.shell(f"tokpack push out {repo}").stderr
    before = hub.repositories[repo].branches["main"]
    said = client.shell(f"tokpack push other {repo}").stderr
    assert f"which remain at the revision {before}" in said and "--config" in said
