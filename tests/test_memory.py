from pathlib import Path
from pydoc_data.topics import topics

from tokpack.tokenizing.loading import load_tokenizer

from support import GPT2, run_python, write_jsonl

# VmHWM, unlike ru_maxrss, does not start from the size of the process that ran this one.
MEASURE = """
import pathlib, sys, tokpack
tokpack.build("packed_text", sys.argv[1], out=sys.argv[1] + ".out", workers=1, unit_bytes=2**40)
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


def test_ten_times_the_input_takes_the_same_memory_even_in_one_unit():
    text = Path(write_jsonl("one.jsonl", topics.values())).read_bytes()
    text *= 12_000_000 // len(text)
    Path("small.jsonl").write_bytes(text)
    Path("large.jsonl").write_bytes(text * 10)
    load_tokenizer(GPT2)  # Once it is cached, neither build imports transformers.
    small, large = (int(run_python("-c", MEASURE, f"{n}.jsonl").stdout) for n in ("small", "large"))
    assert large < 1.2 * small
