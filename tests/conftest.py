import functools
import gc
import os
import runpy
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Set before `datasets` is imported, and inherited by pytest's workers and by every subprocess.
OWNS_CACHE = "TOKPACK_TEST_CACHE" not in os.environ
if OWNS_CACHE:
    os.environ["TOKPACK_TEST_CACHE"] = tempfile.mkdtemp(prefix="tokpack-tests-")
CACHE = os.environ["TOKPACK_TEST_CACHE"]
STARTUP = Path(__file__).parent / "startup"
runpy.run_path(STARTUP / "sitecustomize.py")
os.environ |= {
    "HF_DATASETS_CACHE": f"{CACHE}/datasets",
    "HF_MODULES_CACHE": f"{CACHE}/modules",
    "HF_ASSETS_CACHE": f"{CACHE}/assets",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(STARTUP)])),
    # Tests run side by side, and torch's idle threads would spin on the other test's core.
    "OMP_NUM_THREADS": "1",
    # With huge pages, filling a large tensor takes far fewer page faults.
    "THP_MEM_ALLOC_ENABLE": "1",
    # Before its first kernel, torch would compile a header for later ones, and a trial program.
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # No test reports usage or looks for cloud credentials.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
}

settings.register_profile(
    "tokpack",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("tokpack")


def pytest_unconfigure():
    if OWNS_CACHE:
        shutil.rmtree(CACHE, ignore_errors=True)


def pytest_collection_finish():
    """What is imported by now lives to the end, and every `Trainer` would look through it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def remember_tokenizers():
    """Ask the Hub for a tokenizer's commit once, and keep more backends loaded than a user needs."""
    from tokpack.tokenizing import loading
    from tokpack.tokenizing.backends import fastokens, tokenizers

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "hf_hub_download", functools.cache(loading.hf_hub_download))
        patch.setattr(fastokens, "_load", functools.lru_cache(10)(fastokens._load))
        patch.setattr(tokenizers, "load", functools.lru_cache(20)(tokenizers.load))
        yield


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tokenizer folder in which the word "7" has the id 7. BOS is 98 and EOS is 99."""
    from support import numbers_tokenizer

    folder = tmp_path_factory.mktemp("tokenizers") / "tiny"
    numbers_tokenizer().save_pretrained(folder)
    return str(folder)


def pytest_collection_modifyitems(config, items):
    """Loading scripts exist only in `datasets` 3, which `make test` also runs."""
    if not version("datasets").startswith("3."):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("datasets3")])
        items[:] = [item for item in items if not item.get_closest_marker("datasets3")]
