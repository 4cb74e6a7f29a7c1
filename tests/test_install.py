"""What users install works outside the checkout, with no torch."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from support import ROOT, folder_rows, prose, write_jsonl


def run(*command):
    # Without PYTHONPATH, which may point at another version of `datasets`.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_wheel_and_a_git_url_each_run_the_main_job():
    run("git", "clone", "--quiet", ROOT, "clone")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "wheel", "--no-deps", "--wheel-dir", "dist", "./clone")
    (wheel,) = Path("dist").glob("*.whl")
    top_level = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"tokpack"}

    write_jsonl("in.jsonl", prose(200))
    for out, source in {"from_wheel": wheel, "from_git": f"git+file://{ROOT}"}.items():
        run("env/bin/pip", "install", "--no-compile", source)
        assert "torch" not in run("env/bin/pip", "freeze")
        run("env/bin/tokpack", "build", "openwebtext", "in.jsonl", "--out", out)
        assert len(folder_rows(out)) == 6
        run("env/bin/pip", "uninstall", "--yes", "tokpack")
