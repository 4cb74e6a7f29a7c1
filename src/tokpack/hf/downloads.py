"""The `dl_manager` that a builder script gets when its rows are stored."""

from pathlib import Path
from typing import Any, Self

import datasets
from filelock import FileLock

from tokpack.core.hashing import digest
from tokpack.datasets_internals import downloads_folder
from tokpack.sources.named_files import files_named, local_version


class Downloads(datasets.DownloadManager):
    """Unlike the stock class, it extracts again if the archive was replaced or a run was killed."""

    base_path: str

    @classmethod
    def of(cls, builder: Any, download_config: Any = None, download_mode: Any = None) -> Self:
        """A manager with the settings that `download_and_prepare` would give its own."""
        is_forced = download_mode in (datasets.DownloadMode.FORCE_REDOWNLOAD, "force_redownload")
        config = download_config or datasets.DownloadConfig(
            cache_dir=downloads_folder(builder),
            force_download=is_forced,
            force_extract=is_forced,
            use_etag=False,
            token=builder.token,
            storage_options=builder.storage_options,
        )
        made = cls(builder.dataset_name, builder.config.data_dir, config, builder.base_path, False)
        made.base_path = builder.base_path or str(Path.cwd())
        return made

    def extract(self, path_or_paths: Any) -> Any:
        if isinstance(path_or_paths, dict):
            return {key: self.extract(paths) for key, paths in path_or_paths.items()}
        if isinstance(path_or_paths, list | tuple):
            kind = tuple if isinstance(path_or_paths, tuple) else list
            return kind(map(self.extract, path_or_paths))
        return self._extracted(path_or_paths)

    def _extracted(self, path: Any) -> Any:
        config = self.download_config.copy()
        home = Path(config.cache_dir or datasets.config.DOWNLOADED_DATASETS_PATH, "extracted")
        home.mkdir(parents=True, exist_ok=True)
        archives = files_named(Path(self.base_path, path), in_folders=False)
        note = home / f"tokpack-{digest([file.url for file in archives] or str(path))[:32]}"
        version = local_version(archives)
        with FileLock(f"{note}.lock"):
            if config.force_extract or not (note.exists() and note.read_text() == version):
                note.unlink(missing_ok=True)
                config.force_extract = True
            stock = datasets.DownloadManager(download_config=config, base_path=self.base_path)
            extracted = stock.extract(path)
            note.write_text(version)
        return extracted
