"""datatrove's DocumentTokenizer on all cores, with its shuffling off, as tokpack does none.

Usage: datatrove_tokenizer.py PARQUET_FOLDER OUT TOKENIZER_JSON
"""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import ParquetReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    folder, out, tokenizer = sys.argv[1:]
    writer = DocumentTokenizer(
        f"{out}/tokens",
        tokenizer_name_or_path=tokenizer,
        eos_token="<|endoftext|>",
        shuffle_documents=False,
    )
    pipeline = [ParquetReader(folder), writer]
    LocalPipelineExecutor(pipeline, tasks=os.cpu_count(), logging_dir=f"{out}/logs").run()
