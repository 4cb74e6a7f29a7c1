"""Check that llama.cpp tokenizes and generates with a reduced SmolLM2 as transformers does.

    python scripts/check_gguf.py CHECKOUT BIN

CHECKOUT is llama.cpp's source, whose converter needs `sentencepiece`. BIN holds llama-tokenize and
llama-completion. The GGUF file is made by the script that docs/small-models.md shows, read from that
page. Both sides run in float32 and decode greedily. The exit status is 1 if any result differs.

SmolLM2's tokenizer.json splits off digits first, and so does llama.cpp. transformers 5 drops that
rule, which shows where several spaces precede a digit. Such text is compared with the rule put back.
"""

import copy
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import datasets
import transformers

import tokpack

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = Path(__file__).parents[1] / "docs/small-models.md"
SIZE, NEW_TOKENS = 8192, 24
QUESTIONS = ["What is the capital of France?", "What is a Python list?", "Describe a walrus."]
PROSE = "\n".join(topics.values())
SPACED_DIGITS = re.compile(r"\s{2,}(?=\d)")
TEXTS = {
    "prose and code": SPACED_DIGITS.sub(" ", PROSE),
    "the same, with its spaces before digits": PROSE,
    "words outside the map": "The walrus's tusks weren't photosynthesizing, Mrs. Ouagadougou!",
    "other scripts": "Grüße, 世界! Привет 🦙 e\u0301",
    "numbers and spaces": "3.14159 + 1,000,000 =\t42 \n\n  x\r\n",
    "special tokens": "<|im_start|>user\nHi<|im_end|>\n<|endoftext|>",
}


def run(*command: Any) -> str:
    done = subprocess.run([*map(str, command)], stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode(errors="replace"))
    return done.stdout.decode()


def reduce(out: Path) -> None:
    full = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = [*topics.values(), *[prompt_of(full, QUESTIONS[0])] * 9]
    corpus = datasets.Dataset.from_dict({"text": texts})
    vocab = tokpack.select_vocab(
        corpus, size=SIZE, model=MODEL, lossless=True, special_tokens="parse"
    )
    tokpack.reduce_model(MODEL, vocab, out)


def convert(checkout: Path, small: Path, gguf: Path) -> None:
    script = gguf.with_name("to_gguf.py")
    script.write_text(re.findall(r'title="to_gguf.py"\n(.*?)```', PAGE.read_text(), re.DOTALL)[0])
    run(sys.executable, script, checkout, MODEL, small, "--outfile", gguf, "--outtype", "f32")


def prompt_of(tokenizer: Any, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def compare(programs: Path, small: Path, gguf: Path) -> bool:
    tokenizer = transformers.AutoTokenizer.from_pretrained(small)
    model = transformers.AutoModelForCausalLM.from_pretrained(small, dtype="float32")
    with_rule = copy.deepcopy(tokenizer)
    published = transformers.PreTrainedTokenizerFast.from_pretrained(MODEL).backend_tokenizer
    with_rule.backend_tokenizer.pre_tokenizer = published.pre_tokenizer
    file, results = gguf.with_name("prompt.txt"), []
    for name, text in TEXTS.items():
        file.write_bytes(text.encode())
        ids = run(programs / "llama-tokenize", "-m", gguf, "-f", file, "--ids", "--no-escape")
        expected = (with_rule if SPACED_DIGITS.search(text) else tokenizer).encode(
            text, verbose=False
        )
        results.append(json.loads(ids) == expected)
        print("same" if results[-1] else "DIFFERENT", f"{len(expected):,} ids: {name}")
    flags = f"-n {NEW_TOKENS} -c 256 -t 1 --temp 0 -ctk f32 -ctv f32 -no-cnv --no-display-prompt"
    for question in QUESTIONS:
        prompt = prompt_of(tokenizer, question)
        answer = run(programs / "llama-completion", "-m", gguf, "-p", prompt, *flags.split())
        inputs = tokenizer(prompt, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        expected = tokenizer.decode(new[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        # llama.cpp adds these words where the model stops, and two newlines.
        if new[0, -1] == tokenizer.eos_token_id:
            expected += " [end of text]\n"
        results.append(answer == f"{expected}\n\n")
        print(f"same {expected!r}" if results[-1] else f"DIFFERENT {answer!r}, not {expected!r}")
    return all(results)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    checkout, programs = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        small, gguf = Path(folder, "small"), Path(folder, "small.gguf")
        reduce(small)
        convert(checkout, small, gguf)
        sys.exit(0 if compare(programs, small, gguf) else 1)


if __name__ == "__main__":
    main()
