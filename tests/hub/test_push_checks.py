"""A push that cannot work, or would do harm, sends nothing."""

import re
from pathlib import Path

import pytest
from hub.pushed import card_of
from hub.routes import READ_TOKEN

from tokpack import TokpackError

pytest_plugins = ["hub.client"]


def test_no_token_is_one_clear_line(hub, client, build):
    build()
    result = client.shell("tokpack push out me/rows", check=False, HF_TOKEN="")
    assert result.returncode == 1 and not hub.requests
    assert re.fullmatch(r"Error: There is no Hub token\. Run `hf auth login`.*\n", result.stderr)


@pytest.mark.parametrize(
    ("options", "exists", "message"),
    [
        ({"token": READ_TOKEN}, False, "403, You may not write here. Use a token that may write"),
        ({"token": READ_TOKEN}, True, "403, You may not write here. Use a token that may write"),
        ({"repo": "others/rows"}, False, "403, .* check the user or organisation"),
        ({"token": "dummy-expired"}, False, "401, .* token was not accepted: run `hf auth login`"),
    ],
)
def test_no_right_to_write_is_one_clear_line(hub, repo, build, push, options, exists, message):
    build()
    if exists:
        hub.create(repo)
    with pytest.raises(
        TokpackError, match=rf"\ACannot push to \S+: the Hub answered {message}.*\Z"
    ):
        push(**options)
    assert not hub.stored


@pytest.mark.parametrize(
    ("built", "options", "message"),
    [
        ({}, {"folder": "nowhere"}, "nowhere is not a local folder"),
        ({}, {"folder": "."}, "has no provenance.json"),
        ({}, {"repo": "a/b/c"}, "Give USER/NAME"),
        ({}, {"config": "data"}, "cannot name a config"),
        ({}, {"config": "../up"}, "cannot name a config"),
        ({"format": "nanogpt", "seq_len": 1024}, {}, "has the format 'nanogpt'"),
    ],
)
def test_a_mistake_is_refused_before_the_hub_is_asked(hub, build, push, built, options, message):
    build(**built)
    with pytest.raises(TokpackError, match=message):
        push(**options)
    assert not hub.requests


def test_a_damaged_folder_is_refused_before_the_hub_is_asked(hub, build, push):
    build()
    shard = min(Path("out/data").iterdir())
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(TokpackError, match=f"{shard.name} does not have the listed checksum"):
        push()
    assert not hub.requests


def test_a_card_that_the_hub_refuses_is_refused_before_anything_is_made(hub, repo, build, push):
    build(license="my own")
    with pytest.raises(TokpackError, match=r'"license" must be a known id\. Fix that'):
        push()
    assert not hub.stored and repo not in hub.repositories


def test_so_is_one_that_is_wrong_only_when_merged(hub, repo, build, push):
    build(), hub.create(repo, {"README.md": b"---\nlicense: my own\n---\n"})
    with pytest.raises(TokpackError, match=r"as merged with that of out: .*must be a known id"):
        push()
    assert not hub.stored


def test_a_build_into_a_repository_is_refused(hub, client, repo):
    hub.create(repo)
    with pytest.raises(TokpackError, match="Build into a local folder.*`tokpack push`"):
        client("tokpack.build('synthetic', num_rows=2, out=out)", out=f"hf://datasets/{repo}")
    assert not hub.requests


@pytest.mark.parametrize(
    ("files", "config", "message"),
    [
        ({"data/train-extra.parquet": b"a"}, None, "not this config's .*train-extra"),
        ({"tokenizer/tokenizer.json": b"a"}, None, "not this config's .*tokenizer.json"),
        (
            {"data/train-00000-of-00001.parquet": b"a", "README.md": card_of("raw", "data/*")},
            None,
            "not this config's",
        ),
        ({"train.jsonl": b"{}"}, "short", "'train.jsonl', that a first named config would hide"),
        ({"a.jsonl": b"{}", "README.md": card_of("raw", "a.jsonl")}, "short", "are not Parquet"),
        ({".gitignore": b"*.parquet"}, None, r"\.gitignore of \S+ excludes 'data/train"),
        ({"README.md": b"---\na: [\n---\n"}, None, "on the Hub: The YAML of README.md is broken"),
    ],
)
def test_a_push_that_would_harm_a_repository_is_refused(
    hub, repo, build, push, files, config, message
):
    build()
    repository = hub.create(repo, files)
    with pytest.raises(TokpackError, match=message):
        push(config=config)
    assert len(repository.commits) == 1 and not hub.stored
