"""A Hub dataset as the files of one commit."""

import datasets
from huggingface_hub import HfApi

from tokpack._datasets import NO_HUB_SCRIPTS
from tokpack._errors import TokpackError, first_line


def hub_files(
    repo_id: str, config: str | None, revision: str | None, token: str | bool | None
) -> tuple[str, dict[str, list[str]]]:
    """The commit that `revision` names now, and the URLs of each split's files in it."""
    try:
        commit = str(HfApi(token=token).dataset_info(repo_id, revision=revision).sha)
        # `datasets` knows how a repository's card and file names define its configs and splits.
        builder = datasets.load_dataset_builder(
            repo_id, config, revision=commit, token=token, **NO_HUB_SCRIPTS
        )
    except Exception as error:  # The two libraries and their HTTP clients share no error type.
        raise TokpackError(
            f"Cannot open the Hub dataset {repo_id!r}: {first_line(error)}. Check dataset, "
            "dataset_config and dataset_revision, and run `hf auth login` if it is private."
        ) from error
    return commit, {str(split): list(urls) for split, urls in builder.config.data_files.items()}
