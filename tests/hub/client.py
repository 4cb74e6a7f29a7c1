"""Fixtures that run the real clients in a subprocess, against the test Hub and nothing else.

The clients read HF_ENDPOINT on import, hence the subprocess. What they would send elsewhere is off:
telemetry, download counts (S3), and the dataset viewer, whose host is derived from the endpoint. An
audit hook refuses any other host before it is looked up, and fails the test. Xet is off unless a test
turns it on, and then goes where the test Hub's token says, which is back to that Hub.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hub.routes import WRITE_TOKEN
from hub.server import Hub

from tokpack import TokpackError

from support import ROOT

_GUARD = """
import sys

def guard(event, arguments):
    if event == "socket.connect":
        address = arguments[1]
    elif event == "socket.getaddrinfo":
        address = arguments[:2]
    else:
        return
    if isinstance(address, tuple) and address != ("127.0.0.1", {port}):
        with open({strays!r}, "a") as strays:
            print(address, file=strays)
        raise OSError(f"a test may not reach {{address}}")

sys.addaudithook(guard)
"""
_EVALUATE = """
import json, os, sys, time, traceback, types
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
import datasets
datasets.config.USE_PARQUET_EXPORT = False
import huggingface_hub.utils._http
# The client's own pauses between tries add up to 23 seconds. Those of tokpack are kept.
huggingface_hub.utils._http.time = types.SimpleNamespace(sleep=lambda seconds: time.sleep(0.01))
import tokpack
for line in sys.stdin:
    folder, expression, names, patience = json.loads(line)
    os.chdir(folder)
    os.environ["TOKPACK_HUB_WAIT"] = str(patience)
    try:
        answer = {"value": eval(expression, {"datasets": datasets, "tokpack": tokpack, **names})}
    except tokpack.TokpackError as error:
        answer = {"refusal": str(error)}
    except Exception:
        answer = {"crash": traceback.format_exc()}
    print(json.dumps(answer, default=repr), file=answers, flush=True)
"""


def environment(hub, home):
    """For a process that may reach only `hub`. Other hosts that it tries are noted in `strays`."""
    (home / "strays").touch()
    guard = _GUARD.format(port=hub.server_port, strays=str(home / "strays"))
    hidden = (ROOT / "tests/startup/sitecustomize.py").read_text()
    (home / "sitecustomize.py").write_text(hidden + guard)
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HF_", "HUGGING")) and not name.lower().endswith("_proxy")
    }
    return inherited | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(home), os.getenv("PYTHONPATH")])),
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(home / "hf"),
        "HF_TOKEN": WRITE_TOKEN,
        "HF_HUB_DISABLE_XET": "1",
        # For the tests that turn Xet on. Its own pauses between tries add up to minutes.
        "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1",
        "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms",
        "HF_XET_TELEMETRY_ENABLED": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Client:
    """One process serves all the tests, as starting one takes seconds."""

    def __init__(self, hub, home):
        self.patience = ""
        self.strays = home / "strays"
        self.env = environment(hub, home)
        self.process = subprocess.Popen(
            [sys.executable, "-c", _EVALUATE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.env,
            text=True,
        )

    def __call__(self, expression, **names):
        """The value of a Python expression over `datasets`, `tokpack` and `names`."""
        print(
            json.dumps([str(Path.cwd()), expression, names, self.patience]),
            file=self.process.stdin,
            flush=True,
        )
        answer = json.loads(self.process.stdout.readline())
        if "refusal" in answer:
            raise TokpackError(answer["refusal"])
        assert "crash" not in answer, answer["crash"]
        return answer["value"]

    def shell(self, command, check=True, **env):
        result = subprocess.run(
            ["bash", "-euc", command],
            capture_output=True,
            text=True,
            env=self.env | env,
            timeout=300,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result


@pytest.fixture(scope="session")
def hub_and_client(tmp_path_factory):
    with Hub() as hub:
        client = Client(hub, tmp_path_factory.mktemp("client"))
        with client.process:
            yield hub, client


@pytest.fixture
def hub(hub_and_client):
    hub_and_client[0].repositories.clear()
    hub_and_client[0].forget()
    return hub_and_client[0]


@pytest.fixture
def client(hub_and_client):
    hub_and_client[1].patience = ""
    yield hub_and_client[1]
    strays = hub_and_client[1].strays.read_text()
    hub_and_client[1].strays.write_text("")
    assert not strays, f"The client tried to reach {strays}"
