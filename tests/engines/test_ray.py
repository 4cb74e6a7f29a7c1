"""Ray gives the folder of a local build."""

import json
from pathlib import Path

import pytest
from engines.settings import FLAGS

import tokpack
from tokpack.engines import ray as engine

from support import (
    ROOT,
    folder_files,
    run_python,
    write_jsonl,
)

# Units wait until both nodes have one. The worker that first reads 3.jsonl dies half way through it.
DYING_SCRIPT = """
import json, os, pathlib, signal, time
from tokpack.builders import PackedText

class Dying(PackedText):
    def documents(self, path):
        folder = pathlib.Path(path).parent.parent
        if (folder / "on-ray").exists():
            import ray
            (folder / f"node-{ray.get_runtime_context().get_node_id()}").touch()
            deadline = time.time() + 60
            while len(list(folder.glob("node-*"))) < 2 and time.time() < deadline:
                time.sleep(0.1)
        for number, line in enumerate(open(path)):
            if path.endswith("3.jsonl") and number == 20 and (folder / "doomed").exists():
                (folder / "doomed").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            yield json.loads(line)
"""


def on_ray(nodes, *arguments, **settings):
    pytest.importorskip("ray")
    return run_python(
        ROOT / "tests/engines/ray_driver.py",
        nodes,
        "build",
        *arguments,
        "--engine",
        "ray",
        **settings,
    )


def test_two_ray_nodes_give_the_local_folder_even_when_a_worker_is_killed(corpus):
    Path("dying.py").write_text(DYING_SCRIPT)
    tokpack.build("dying.py", "in", out="local", seq_len=64, unit_bytes=4000)
    Path("doomed").touch()
    Path("on-ray").touch()
    on_ray(2, "dying.py", "in", *FLAGS[:4], "--out", "ray")
    assert not Path("doomed").exists() and len(list(Path().glob("node-*"))) == 2
    assert folder_files("ray") == folder_files("local")


def test_ray_tokenizes_and_packs_a_later_stage_with_chats_in_two_rounds(corpus):
    tokpack.build("packed_text", "in/[2-5].jsonl", total_tokens=400, out="main")
    Path("t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content + eos_token }}{% endfor %}"
    )
    chats = [{"prompt": f"Count to {n}.", "completion": "and " * n} for n in range(1, 60)]
    question = "Which planet of our own solar system has the longest day?"
    chats += [{"prompt": question, "completion": name} for name in ("Venus", "Mars", "Earth")]
    mix = {"a": {"data_files": "in/[0-3].jsonl", "share": 9}, "b": {"data_files": "in", "share": 3}}
    mix["chats"] = {"data_files": write_jsonl("chats.jsonl", chats), "share": 1, "min_tokens": 16}
    mix["chats"] |= {"builder": "packed_chat", "chat_template": "t.jinja"}
    recipe = {"builder": "packed_text", "mix": mix, "validation_fraction": 0.1, "unit_bytes": 4000}
    recipe |= {"after": "main", "stable_sample": True}
    recipe |= {"decontaminate": write_jsonl("eval.jsonl", [question])}
    Path("mix.json").write_text(json.dumps(recipe))
    parts = tokpack.build("mix.json", out="local")["splits"]["train"]["ledger"]["parts"]
    assert parts["a"]["available_tokens_seen_before"]
    assert {"length", "contaminated"} <= set(parts["chats"]["skipped_by_reason"])
    assert (
        "Found 0 tokens" in on_ray(2, "mix.json", "--token-cache", "shared", "--out", "ray").stderr
    )
    assert folder_files("ray") == folder_files("local")


def test_a_local_ray_cluster_passes_on_a_clear_error(corpus):
    with Path("in/5.jsonl").open("a") as file:
        file.write("{\n")
    result = on_ray(0, "packed_text", "in", *FLAGS, "--out", "ray", check=False)
    assert (
        result.returncode == 1
        and "5.jsonl, line 46" in result.stderr
        and "set --on-bad-record skip." in result.stderr
        and "Traceback" not in result.stderr
    )


AFTER_A_FAILURE = """
import contextlib, pathlib
from tokpack.engines.ray import _run_task
shipped = pathlib.Path("work").read_bytes()
with contextlib.suppress(ZeroDivisionError):
    _run_task(shipped, 0)
print(_run_task(shipped, 1), _run_task(shipped, 1))
"""


def test_a_task_that_fails_leaves_no_state_to_the_next():
    pytest.importorskip("ray")
    taken = []

    def work(task):
        taken.append(task)
        return len(taken) / task

    # In a process of its own, as a task changes the threads of the tokenizers.
    Path("work").write_bytes(engine._pickled(work))
    assert run_python("-c", AFTER_A_FAILURE).stdout.split() == ["1.0", "2.0"]
