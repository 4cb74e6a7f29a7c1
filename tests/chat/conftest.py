import pytest
from agent_support import TEMPLATE

import tokpack

from support import write_jsonl


@pytest.fixture
def load(tiny):
    """The rows of some conversations, one each."""

    def load(*records, **options):
        records = [{"messages": each} if isinstance(each, list) else each for each in records]
        defaults = {
            "tokenizer": tiny,
            "chat_template": TEMPLATE,
            "packing": "none",
            "seq_len": None,
        }
        source = {"data_files": write_jsonl("a.jsonl", records)} if records else {}
        return list(
            tokpack.load_dataset(
                "packed_chat", split="train", streaming=True, **defaults | source | options
            )
        )

    return load
