import datasets
import pytest

import tokpack


@pytest.fixture(scope="session")
def numbered(tmp_path_factory):
    """Folders in which a row's first id is its number, by their rows. A row group has 16."""
    folders = {}
    with pytest.MonkeyPatch.context() as patch:
        for rows in (1, 5, 64, 203, 9001):
            table = datasets.Dataset.from_dict({"input_ids": [[i, 0] for i in range(rows)]})
            folders[rows] = tmp_path_factory.mktemp("numbered") / "rows"
            patch.setattr("tokpack.formats.format.WriterSpec.group_rows", 16)
            tokpack.export(table, out=folders[rows], unit_bytes=3000, workers=1)
    return folders


@pytest.fixture
def one_thread():
    """These models are too small to gain from more, and tests run side by side."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
