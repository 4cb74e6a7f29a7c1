import pytest
from planning.staged import WHOLE

import tokpack


@pytest.fixture
def build(tiny):
    def run(out, **options):
        options = {"tokenizer": tiny, "workers": 1} | WHOLE | options
        return tokpack.build("packed_text", out=out, **options)

    return run
