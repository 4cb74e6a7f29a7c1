"""An encoding turns records into documents."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from tokpack.core.ledger import Ledger
from tokpack.packing.documents import Documents
from tokpack.sources.columns import Columns
from tokpack.sources.records import Records
from tokpack.tokenizing.options import TokenizerOptions


class Encoding(TokenizerOptions, ABC):
    HAS_LABELS: ClassVar[bool] = False
    PROMPT: ClassVar[str | None] = None  # The value of `validation_by` that stands for `prompts`.

    # The columns that documents carry along. Planning finds their types.
    kept: pa.Schema | None = None

    @property
    @abstractmethod
    def columns(self) -> Columns:
        """The columns of the input that it reads."""

    @abstractmethod
    def encode(self, records: Records, ledger: Ledger) -> Documents:
        """A document for each record, which is empty where the record is skipped.

        All that it skips or counts must go through `records`. Where a record gives several
        documents, it says so in `of_records`, and adds the further ones to `ledger.documents`.
        """

    @abstractmethod
    def encode_with_contents(
        self, records: Records, ledger: Ledger
    ) -> tuple[Documents, Iterable[Any]]:
        """`encode`, and the bytes of what each live record says, whatever the tokenizer."""

    @abstractmethod
    def texts(self, records: Records) -> list[list[str]]:
        """The texts of each live record, in which decontamination looks."""

    def split_contents(self, records: Records) -> list[bytes] | None:
        """What `validation_fraction` and `stable_sample` hash of each record, if not those contents."""
        return None

    def prompts(self, records: Records) -> list[Any]:
        return [None] * len(records)

    def text_bytes(self, records: Records) -> np.ndarray:
        """The size in UTF-8 of each record that is one text, and 0 for any other."""
        return np.zeros(len(records), np.int64)

    def settings(self) -> list[Any]:
        """All that its documents depend on, beside the records. The token cache goes by it."""
        tokenizer = self.loaded_tokenizer
        return [type(self).__name__, tokenizer.fingerprint, tokenizer.backend, self.recorded()]
