"""What users install works outside the checkout, with no torch."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from support import ROOT, folder_rows, prose, write_jsonl


def run(*command):
    # PYTHONPATH may point at another `datasets`, and a git hook's variables at the real repository.
    # With bytecode kept, the second build compiles no library again.
    unset = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    env = {name: value for name, value in os.environ.items() if name not in unset}
    result = subprocess.run(command, capture_output=True, text=True, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def commit_tree(source, copy):
    """A new repository of the files as they are now, but for those that git ignores."""
    names = run("git", "-C", source, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in names.split("\0"):
        if Path(source, name).is_file():
            Path(copy, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(source, name), Path(copy, name))
    commit(copy)


def commit(folder):
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    run(*git, "init")
    run(*git, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message", "The tree")


def test_the_tree_that_is_installed_has_the_changes_since_the_last_commit():
    for name in ("edited", "removed"):
        write_jsonl(f"work/{name}", ["old"])
    commit("work")
    Path("work/removed").unlink()
    for name in ("edited", "new", "ignored", ".gitignore"):
        Path("work", name).write_text("ignored")
    commit_tree("work", "tree")
    assert run("git", "-C", "tree", "ls-files").split() == [".gitignore", "edited", "new"]
    assert run("git", "-C", "tree", "show", "HEAD:edited") == "ignored"


def test_a_wheel_and_a_git_url_each_run_the_main_job():
    commit_tree(ROOT, "tree")
    # This environment's pip serves the new one, which saves installing another.
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    pip = [sys.executable, "-m", "pip", "--python", "env"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", "dist", "./tree")
    (wheel,) = Path("dist").glob("*.whl")
    top_level = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {"tokpack"}

    write_jsonl("in.jsonl", prose(200))
    for out, source in {
        "from_wheel": wheel,
        "from_git": f"git+{Path('tree').absolute().as_uri()}",
    }.items():
        run(*pip, "install", "--no-compile", source)
        installed = [path.name for path in Path("env").glob("lib/*/site-packages/*.dist-info")]
        assert installed and not any("torch" in name for name in installed)
        run("env/bin/tokpack", "build", "openwebtext", "in.jsonl", "--out", out)
        assert len(folder_rows(out)) == 6
        run(*pip, "uninstall", "--yes", "tokpack")
