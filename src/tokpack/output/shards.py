"""One unit's rows as one Parquet shard."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokpack._hashing import sha256
from tokpack._ledger import Ledger
from tokpack._ragged import regroup
from tokpack.output.folder import CountedFile
from tokpack.output.job import Job

FOOTER_KEY = "tokpack"
_ROW_GROUP_TOKENS = 2**20


def row_group_rows(job: Job) -> int:
    return max(1, _ROW_GROUP_TOKENS // job.row_length)


def row_sha256(table: pa.Table, index: int) -> str:
    return sha256(np.asarray(table["input_ids"][index].values, "<i4").tobytes())


def write_shard(
    job: Job, tables: Iterable[pa.Table], ledger: Ledger, file: CountedFile
) -> dict[str, Any]:
    """Write `tables`, which fill in `ledger` as they come. Return the hashes of the outer rows."""
    hashes: dict[str, Any] = {}
    # The schema holds none of the metadata of `datasets`, which its old versions cannot read.
    # Plain zstd is smaller than a dictionary here, and no slower.
    with pq.ParquetWriter(
        pa.PythonFile(file, "w"),
        job.schema,
        compression="zstd",
        use_dictionary=False,
        write_statistics=False,
        write_batch_size=2**16,
        data_page_size=2**18,
    ) as writer:
        for group in regroup(tables, row_group_rows(job)):
            writer.write_table(group, len(group))
            hashes.setdefault("first_row_sha256", row_sha256(group, 0))
            hashes["last_row_sha256"] = row_sha256(group, -1)
        footer = {"fingerprint": job.fingerprint, "ledger": ledger.as_dict()}
        writer.add_key_value_metadata({FOOTER_KEY: json.dumps(footer)})
    return hashes
