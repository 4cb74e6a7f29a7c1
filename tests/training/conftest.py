import pytest


@pytest.fixture
def one_thread():
    """These models are too small to gain from more, and tests run side by side."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
