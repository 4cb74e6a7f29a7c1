import os

from tokpack.storage import download_cache


def test_kept_blocks_are_bounded_and_a_damaged_one_is_fetched_again(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path))
    monkeypatch.setattr(download_cache, "KEPT_BYTES", 4 * 2**20)
    monkeypatch.setattr(download_cache, "_BLOCK", 1000)
    data, fetched = os.urandom(40_500), []

    def read(start, stop):
        def fetch(start, stop):
            fetched.append(start)
            return data[start:stop]

        return download_cache.Blocks("a", len(data), fetch).read(start, stop)

    assert read(1500, 3001) == read(1500, 3001) == data[1500:3001] and len(fetched) == 3
    folder = tmp_path / "tokpack/downloads/blocks"
    for block in folder.iterdir():
        block.write_bytes(block.read_bytes()[:-1] + bytes([block.read_bytes()[-1] ^ 1]))
    assert read(1500, 3001) == data[1500:3001] and len(fetched) == 6
    assert read(0, len(data)) == data and len(list(folder.iterdir())) <= 4 + 8
