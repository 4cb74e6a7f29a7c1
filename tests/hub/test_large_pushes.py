"""Pushes of more files than one commit, or one folder, may hold."""

import itertools
import re
import subprocess
from contextlib import suppress

import pytest
from hub.pushed import COMMIT, pushed_files, shown
from hub.server import DROP, Fault

import tokpack
from tokpack import TokpackError

pytest_plugins = ["hub.client"]


@pytest.fixture
def setting(client):
    """Set a constant of tokpack in the client, for one test."""
    before = []

    def setting(module, name, value):
        target = f"__import__('importlib').import_module('tokpack.{module}'), {name!r}"
        before.append((target, client(f"getattr({target})")))
        client(f"setattr({target}, {value!r})")

    yield setting
    for target, value in before:
        client(f"setattr({target}, {value!r})")


@pytest.fixture
def small_commits(hub, setting):
    """Three shards and the files beside them then need a pull request."""
    hub.limits.files_a_commit = 3
    setting("hub.committing", "FILES_PER_COMMIT", 3)


def test_many_shards_go_100_to_a_commit_and_a_killed_push_resumes(
    hub, client, repo, build, push, load
):
    build(), push()
    repository, old = hub.repositories[repo], pushed_files("out")
    shards = build(documents=120, unit_bytes=24, seq_len=8)
    assert len(shards) > 115
    hub.count_anew()
    with subprocess.Popen(["tokpack", "push", "out", repo], env=client.env) as process:
        hub.faults.append(Fault("PUT /store/", process.kill, skip=110))
    assert process.returncode == -9 and shown(repository.files()) == old
    push()
    assert sorted(hub.stored) == sorted(shards) and hub.commit_sizes[:2] == [100, 100]
    # Each shard has a manifest.
    assert len(hub.commit_sizes) == 3 and hub.calls["api"] < 50
    assert [shown(repository.files(c)) for c in repository.history] == [
        {},
        old,
        pushed_files("out"),
    ]
    assert [pull.status for pull in repository.pulls.values()] == ["merged"]

    # As an input, its provenance is looked for once and not for each shard.
    hub.count_anew()
    client("tokpack.build('packed_text', dataset=repo, out='again', max_docs=5)", repo=repo)
    assert hub.calls["api"] == 2 and tokpack.ledger("again")["train"]["documents"] == 5


@pytest.mark.parametrize("after", [False, True])
def test_a_push_that_stops_at_any_write_leaves_the_old_or_the_new(
    hub, repo, build, push, small_commits, after
):
    build("old", documents=90, seq_len=8), push("old")
    old, shards, new = hub.repositories[repo].files(), build(), pushed_files("out")
    hub.count_anew(), push()
    whole = sum(hub.commit_sizes)
    for writes in itertools.count():
        repository = hub.create(repo, old)
        hub.store.clear(), hub.count_anew(), hub.windows.clear()
        # A push does nothing more after a refusal, so the Hub sees what it would of a kill.
        stop = Fault(f"PUT|{COMMIT}|POST .*/merge", 400, skip=writes, after=after)
        hub.faults[:] = [stop]
        with suppress(TokpackError):
            push()
        if stop.times:
            break
        assert shown(repository.files()) in (shown(old), new)
        push()
        assert [shown(repository.files(c)) for c in repository.history] == [shown(old), new]
        assert sorted(hub.stored) == sorted(shards) and len(repository.pulls) == 1
        assert sum(hub.commit_sizes) == whole
    assert writes >= len(shards) + 3


@pytest.mark.parametrize(
    "fault",
    [
        lambda: Fault(COMMIT, DROP, after=True),
        lambda: Fault(COMMIT, DROP, after=True, skip=1),
        lambda: Fault("POST .*/merge", DROP, after=True),
        lambda: Fault("POST .*/merge", 503),
        lambda: Fault("GET .*/discussions", 429),
    ],
)
def test_a_lost_answer_makes_no_second_request_or_commit(
    hub, repo, build, push, small_commits, fault
):
    build(), hub.faults.append(fault())
    commit, repository = push(), hub.repositories[repo]
    assert not hub.faults[0].times and len(repository.pulls) == 1
    assert repository.history[1:] == [commit] and shown(repository.files()) == pushed_files("out")


def test_a_large_push_waits_for_the_limit_on_commits_and_goes_to_its_branch(
    hub, repo, build, push, small_commits
):
    hub.limits.commits, hub.limits.commit_window = 2, 1
    build(), push(revision="try")
    repository = hub.repositories[repo]
    assert hub.statuses[429] == 1 and shown(repository.files()) == {}
    assert shown(repository.files("try")) == pushed_files("out")


def test_a_large_push_to_a_pull_request_opens_no_other(hub, repo, build, push, small_commits):
    build()
    (repository := hub.create(repo)).open_pull("Mine")
    push(revision="refs/pr/1")
    assert (
        shown(repository.files("refs/pr/1")) == pushed_files("out") and len(repository.pulls) == 1
    )


def test_a_large_push_keeps_an_edit_and_closes_only_its_own_requests(
    hub, repo, build, push, small_commits
):
    shards, repository = build(), hub.create(repo)
    hub.faults.append(Fault(COMMIT, 400, skip=1))
    with pytest.raises(TokpackError):
        push()
    repository.pulls[1].author = "stranger"
    repository.commit({"planted.txt": b"a"}, "refs/pr/1")
    edit = {"README.md": b"Written meanwhile.\n"}
    hub.faults.append(Fault(COMMIT, lambda: repository.commit(edit), skip=1))
    push()
    assert [pull.status for pull in repository.pulls.values()] == ["open", "closed", "merged"]
    assert b"Written meanwhile." in repository.files()["README.md"]
    assert "planted.txt" not in repository.files() and sorted(hub.stored) == sorted(shards)


def test_too_many_files_are_refused_with_a_unit_size_that_would_do(hub, build, push, setting):
    hub.limits.files_a_folder = 10
    setting("hub.push_checks", "MAX_IN_FOLDER", 10)
    assert len(build(unit_bytes=100)) > 10
    with pytest.raises(TokpackError, match="files in data/, and the Hub allows 10 in") as refusal:
        push()
    assert not hub.requests
    assert len(build(unit_bytes=int(re.search(r"unit_bytes=(\d+)", str(refusal.value))[1]))) > 1
    push()


def test_that_size_allows_for_the_manifest_of_each_shard(build, push, setting):
    setting("hub.push_checks", "MAX_IN_REPOSITORY", 40)
    assert len(build(unit_bytes=100)) == 20
    with pytest.raises(TokpackError, match="the Hub advises 40") as refusal:
        push()
    assert len(build(unit_bytes=int(re.search(r"unit_bytes=(\d+)", str(refusal.value))[1]))) <= 8
    push()
