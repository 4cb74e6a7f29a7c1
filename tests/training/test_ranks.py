"""No two processes get the same rows, unless that was asked for."""

import functools
import os
import signal
from contextlib import contextmanager

import pytest
from training_support import numbers, order_of

import tokpack
from tokpack import Loader, TokpackError

from support import ROOT, flat, run_python

torch = pytest.importorskip("torch")

loader = functools.partial(Loader, batch_size=8, collate=numbers)
READERS = pytest.mark.parametrize("reader", [loader, tokpack.stream], ids=["Loader", "stream"])
SAME_ROWS = r"job's 2 processes would get the same rows.*data-parallel.*give world_size=1"


@contextmanager
def process_group(rank=0, world_size=2):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group(
        "fake", store=FakeStore(), rank=rank, world_size=world_size
    )
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


@contextmanager
def launcher():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        yield


@pytest.mark.parametrize("job", [process_group, launcher])
def test_a_loader_with_no_world_size_is_refused_when_it_is_made_in_a_job(numbered, job):
    with job(), pytest.raises(TokpackError, match=SAME_ROWS):
        loader(numbered[64])


def test_so_is_a_stream_that_no_trainer_can_be_about_to_divide(numbered):
    program = f"""
import os, tokpack
os.environ["WORLD_SIZE"] = "2"
try:
    tokpack.stream({str(numbered[64])!r})
except tokpack.TokpackError as error:
    print(error)
"""
    assert "This stream has no world_size" in run_python("-c", program).stdout


@READERS
@pytest.mark.parametrize("job", [process_group, launcher])
@pytest.mark.parametrize("options", [{}, {"rank": 0}])
def test_one_that_was_made_before_the_job_began_is_refused_at_its_first_batch(
    numbered, reader, job, options
):
    rows = reader(numbered[64], **options)
    with job(), pytest.raises(TokpackError, match=SAME_ROWS):
        next(iter(rows))


def test_a_stream_is_refused_in_a_dataloaders_worker_too(numbered):
    batches = torch.utils.data.DataLoader(tokpack.stream(numbered[64]).map(dict), num_workers=1)
    with launcher(), pytest.raises(TokpackError, match="has no world_size"):
        next(iter(batches))


@READERS
def test_a_world_size_of_one_says_that_all_rows_are_meant(numbered, reader, caplog):
    alone = list(reader(numbered[64]))
    with process_group():
        assert list(reader(numbered[64], world_size=1)) == alone
    assert not caplog.text


@READERS
@pytest.mark.parametrize(
    ("options", "message"), [({"world_size": 2}, "no rank"), ({"rank": 1}, "no world_size")]
)
def test_one_of_the_two_alone_is_refused(numbered, reader, options, message):
    with pytest.raises(TokpackError, match=rf'{message}.*mesh\["dp"\]'):
        reader(numbered[64], **options)


def test_the_manuals_loader_gives_the_ranks_of_one_model_the_same_rows(numbered):
    from torch.distributed.device_mesh import init_device_mesh

    code = (ROOT / "docs/loader.md").read_text().partition("def make_loader")[2].partition("```")[0]
    exec(f"def make_loader{code}".replace('"rows"', "folder"), names := {"tokpack": tokpack})
    names["folder"], steps = numbered[64], []
    for rank in range(4):
        with process_group(rank, 4):
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
            steps.append(names["make_loader"](mesh).row_numbers(0))
    assert steps[0] == steps[1] and steps[2] == steps[3] and {*steps[0]}.isdisjoint(steps[2])


class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_loader_is_refused_in_the_workers_of_a_dataloader(numbered, workers):
    rows = Wrapped(loader(numbered[64]))
    with pytest.raises(TokpackError, match="Each worker of a DataLoader would give every row"):
        list(torch.utils.data.DataLoader(rows, batch_size=None, num_workers=workers))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system does not fork.")
def test_a_forked_child_cannot_go_on_with_its_parents_loop(numbered):
    batches = iter(loader(numbered[9001]))
    first = next(batches)
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            list(batches)
        except TokpackError as error:
            os._exit(0 if "before the process was forked" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert first + flat(batches) == order_of(numbered[9001])[:9000]


def test_a_loader_is_a_plain_class():
    assert "__class__" not in vars(Loader)
