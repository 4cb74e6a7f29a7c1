"""Pushes through `hf_xet`, whose errors hold a status only as text."""

import pytest
from hub.pushed import pushed_files, shown
from hub.routes import sha256
from hub.server import DROP, Fault

from tokpack import TokpackError

pytest_plugins = ["hub.client"]
TOKEN, XORB, SHARD = "GET .*/xet-write-token/", "POST /v1/xorbs/", "POST /v1/shards"
SWITCH = "setattr(__import__('huggingface_hub').constants, 'HF_HUB_DISABLE_XET', off)"


@pytest.fixture(autouse=True)
def built_with_xet_on(hub, client, build, request):
    # Xet remembers what it has sent, so each test has rows of its own.
    name = request.node.name
    build(processors=[lambda rows: {"test": [name] * len(rows["input_ids"])}])
    hub.store |= {sha256(data): data for data in pushed_files("out").values()}
    client(SWITCH, off=False)
    yield
    client(SWITCH, off=True)


@pytest.mark.parametrize(
    ("request_", "answer"), [(TOKEN, 429), (XORB, 429), (XORB, 503), (XORB, DROP), (SHARD, 503)]
)
def test_a_push_waits_after_xet_has_given_up(hub, repo, push, request_, answer):
    hub.faults.append(Fault(request_, answer, times=3))
    push()
    assert not hub.faults[0].times and hub.bytes_in and not hub.stored
    assert shown(hub.repositories[repo].files()) == pushed_files("out")


@pytest.mark.parametrize(
    ("answer", "patience", "message"),
    [
        (
            429,
            0,
            "answered 429, Too Many Requests. That is its rate limit: try again later. To wait",
        ),
        (503, 0, "answered 503, Service Unavailable. Try again later"),
        (403, "", "answered 403, Forbidden. Use a token that may write"),
    ],
)
def test_giving_up_names_the_answer_and_its_remedy(hub, client, push, answer, patience, message):
    hub.faults.append(Fault(XORB, answer, times=1000))
    client.patience = patience
    with pytest.raises(TokpackError, match=message):
        push()
