"""An encoding turns records into documents."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from tokpack.core.ledger import Ledger
from tokpack.packing.documents import Documents
from tokpack.sources.columns import Columns
from tokpack.sources.records import Records
from tokpack.tokenizing.options import TokenizerOptions


class Encoding(TokenizerOptions, ABC):
    HAS_LABELS: ClassVar[bool] = False

    @property
    @abstractmethod
    def columns(self) -> Columns:
        """Those that it reads."""

    @abstractmethod
    def encode(self, records: Records, ledger: Ledger) -> Documents:
        """A document for each record, which is empty where the record is skipped.

        All that it skips or counts must go through `records`. Where a record gives several
        documents, it says so in `of_records`, and adds the further ones to `ledger.documents`.
        """

    @abstractmethod
    def contents(self, records: Records) -> list[bytes]:
        """What each live record says, whatever the tokenizer. `validation_fraction` hashes it."""

    def settings(self) -> list[Any]:
        """All that its documents depend on, beside the records. The token cache goes by it."""
        tokenizer = self.loaded_tokenizer
        return [type(self).__name__, tokenizer.fingerprint, tokenizer.backend, self.recorded()]
