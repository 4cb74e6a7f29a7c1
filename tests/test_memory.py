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


SCRIPT = """
import datasets, tokpack
from pydoc_data.topics import topics

class Topics(tokpack.builders.PackedText):
    def __init__(self, copies: int, **options):
        super().__init__(**options)
        self.copies = copies

    def _split_generators(self, dl_manager):
        return [datasets.SplitGenerator("train", {"copies": list(range(self.copies))})]

    def _generate_examples(self, copies):
        for copy in copies:
            yield from ((name, {"text": f"{copy} {text}"}) for name, text in topics.items())
"""


def test_ten_times_the_examples_of_a_script_take_the_same_memory():
    Path("script.py").write_text(SCRIPT)
    load_tokenizer(GPT2)
    measure = MEASURE.replace('"packed_text", sys.argv[1]', '"script.py", copies=int(sys.argv[1])')
    small, large = (int(run_python("-c", measure, copies).stdout) for copies in (16, 160))
    assert large < 1.2 * small
