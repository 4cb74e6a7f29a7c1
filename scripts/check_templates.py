"""Check tokpack's ids and loss masks on every chat template in some folders.

    python scripts/check_templates.py FOLDER...

Each part of a conversation holds a marker word of its own. The check knows nothing of how tokpack
finds answers. It asks for the ids of `apply_chat_template`, and then reads the labels:

- the markers of the chosen assistant turns are supervised, and no others;
- no answer's header is, and each answer is supervised up to a token that is named as a stop;
- results come in their calls' order, unless the template shows which call each answers;
- a marker that the template leaves out is counted in the ledger;
- a record is skipped only if the template shows nothing of its chosen turns.

A refusal must name a cause that transformers' own rendering bears out. The exit status is 1 if any
result is wrong. Models' tokenizers are not needed: one that knows bytes and the templates' markup
stands in for them.
"""

import dataclasses
import datetime
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import tokenizers
import transformers
from transformers.utils import chat_template_utils

from tokpack import TokpackError
from tokpack.chat.encoding import ChatEncoding
from tokpack.core.ledger import Ledger
from tokpack.sources.columns import Columns
from tokpack.sources.records import Records
from tokpack.sources.source import Block
from tokpack.tokenizing.loading import load_tokenizer

Record = dict[str, Any]

THAT_DAY = SimpleNamespace(now=lambda: datetime.datetime(2024, 7, 26))
MARKUP = re.compile(
    r"<[|｜][\w▁:]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|\[e~\[|\]~!?b[\]\[]|<SPECIAL_\d+>|<seed:\w+>"
    r"|</?(?:think|tool_call|tool_response|assistant|user|sep)>|<\w+_of_\w+>|<｜hy_\w+:opensource｜>"
)
# Models stop at tokens with such names. GLM and Gemma 4 stop by opening the next role's turn.
STOP = re.compile(
    r"(?:</s>|</assistant>|<sep>|<turn\|>|\[e~\[|<SPECIAL_12>|<seed:eos>|<｜hy_eos:opensource｜>"
    r"|<end_of_\w+>|<｜end▁of▁sentence｜>|<\|tool_response>|<\|(?:\w+_end|end|end_of_(?:text|msg|turn)"
    r"|eo[tm](?:_id)?|return|calls?|END_OF_TURN_TOKEN|\w+end_sampling|message_sep|tools_suffix"
    r"|user|observation|endoftext|ifm\|\w+end)\|>)"
)
ROLE = re.compile(r"assistant|chatbot|model\n|user|system|human", re.IGNORECASE)
MARKER = re.compile(r"(?:said|thought|tool|value|asked|result|rule|defined|cited)\d[a-z]?x")
COUNTS = {
    "thought": "reasoning_left_out",
    "tool": "tool_calls_left_out",
    "value": "tool_calls_left_out",
    "result": "tool_results_left_out",
    "defined": "tool_definitions_left_out",
    "cited": "documents_left_out",
}


def user(n: int) -> Record:
    return {"role": "user", "content": f"asked{n}x"}


def answer(n: int, **fields: Any) -> Record:
    return {"role": "assistant", "content": f"said{n}x", **fields}


def exchange(n: int, letters: str, content: str = "") -> list[Record]:
    calls, results = [], []
    for letter in letters:
        name, call_id = f"tool{n}{letter}x", f"call0000{letter}"
        function = {"name": name, "arguments": {"city": f"value{n}{letter}x"}}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "content": f"result{n}{letter}x", "tool_call_id": call_id})
    return [answer(n, content=content, tool_calls=calls), *results]


def in_parts(message: Record) -> Record:
    texts = [message["content"], " and more"]
    return message | {"content": [{"type": "text", "text": text} for text in texts]}


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
FUNCTION = {"name": "find", "description": "defined0x", "parameters": CITY | {"required": ["city"]}}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}]}
PLAIN = [user(1), answer(1), user(2), answer(2)]
THINKING = [user(1), answer(1, thinking="thought1x"), user(2), answer(2, thinking="thought2x")]
CALL = [user(1), *exchange(1, "a"), answer(2), user(3), answer(3)]
PARALLEL = [user(1), *exchange(1, "ab"), *CALL[3:]]
# Each case is a record, and the numbers of the answers in it that are supervised.
CASES: dict[str, tuple[Record, str]] = {
    "plain turns": ({"messages": PLAIN}, "12"),
    "a system turn": ({"messages": [{"role": "system", "content": "rule0x"}, *PLAIN]}, "12"),
    "a marked turn": ({"messages": [user(1), answer(1, weight=0), *PLAIN[2:]]}, "2"),
    "reasoning": ({"messages": THINKING}, "12"),
    "lists of parts": ({"messages": list(map(in_parts, PLAIN))}, "12"),
    "arguments": ({"messages": THINKING, "chat_template_kwargs": {"enable_thinking": False}}, "12"),
    "documents": ({"messages": PLAIN, "documents": [{"title": "T", "text": "cited0x"}]}, "12"),
    "a tool call": ({"messages": CALL} | TOOLS, "123"),
    "a last call": ({"messages": CALL[:2]} | TOOLS, "1"),
    "a marked call": ({"messages": [CALL[0], CALL[1] | {"weight": 0}, *CALL[2:]]} | TOOLS, "23"),
    "text and a call": ({"messages": [user(1), *exchange(1, "a", "said1x"), *CALL[3:]]}, "123"),
    "parallel calls": ({"messages": PARALLEL} | TOOLS, "123"),
    "swapped results": ({"messages": [PARALLEL[n] for n in (0, 1, 3, 2, 4, 5, 6)]} | TOOLS, "123"),
}


class Checker:
    def __init__(self, sources: Iterable[str]) -> None:
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, [])
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        self.reference = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
        )
        # Some templates put their markup together, so that it is not in their source.
        built = ["<|user|>", "<|assistant|>", "<｜hy_eos:opensource｜>", "<|ifm|im_end|>"]
        markup = {*built, *(token for source in sources for token in MARKUP.findall(source))}
        self.reference.add_tokens(sorted(markup), special_tokens=True)
        self.tokenizer = load_tokenizer(self.reference)

    def encoding(self, source: str) -> ChatEncoding:
        templates = {"default": source}
        return ChatEncoding(tokenizer=dataclasses.replace(self.tokenizer, chat_templates=templates))

    def runs(self, encoding: ChatEncoding, record: Record) -> tuple[list[int], list[str], Ledger]:
        """The ids, and the text in runs: the even ones are not supervised, and the odd ones are."""
        block, columns = Block([record], 0, lambda index: "It"), Columns((), "", takes_all=True)
        records = Records([block], columns, ledger := Ledger(), skip_bad=False)
        sample = encoding.encode(records, ledger)
        ids, mask = sample.ids.values.tolist(), sample.loss_mask.values.tolist()
        runs = groupby(zip(ids, mask, strict=True), lambda token: token[1])
        return ids, [self.reference.decode([i for i, _ in run]) for _, run in runs], ledger

    def apply(self, messages: list[Record], **settings: Any) -> Any:
        """`apply_chat_template`, on the day that tokpack gives to templates."""
        with mock.patch.object(chat_template_utils, "datetime", THAT_DAY):
            return self.reference.apply_chat_template(messages, **settings)

    def renderings(self, source: str, record: Record) -> Iterator[str]:
        """Those of transformers, for each form of the record in turn. A failure gives its message."""
        for messages in forms(record["messages"]):
            for tools in [record["tools"]] if "tools" in record else [None, []]:
                try:
                    yield self.apply(
                        messages,
                        tools=tools,
                        documents=record.get("documents"),
                        chat_template=source,
                        tokenize=False,
                        **record.get("chat_template_kwargs", {}),
                    )
                except Exception as error:
                    yield f"Failed: {error}"

    def check(self, source: str) -> dict[str, tuple[str, str]]:
        """For each case: "right", "refused" or "wrong", and why."""
        encoding, results = self.encoding(source), {}
        for case, (record, chosen) in CASES.items():
            try:
                ids, runs, ledger = self.runs(encoding, record)
            except TokpackError as error:
                cause = str(error).partition("\n")[0]
                is_true = self.bears_out(cause, source, record)
                results[case] = ("refused" if is_true else "wrong", cause)
                continue
            text = "".join(runs)
            fault = next(faults(runs, record, chosen, ledger), None)
            if not ids and ledger.skipped["no_supervised_token"]:
                shown = "".join(self.renderings(source, record))
                if re.search(rf"(?:said|thought|tool|value)[{chosen}]", shown):
                    fault = "it is skipped, though the template shows an answer"
                elif ledger.counts["tool_calls_left_out"]:
                    fault = None
            elif text not in self.renderings(source, record):
                fault = "the text is not that of transformers"
            elif ids != self.reference.encode(text, add_special_tokens=False):
                fault = "the ids are not those of transformers"
            results[case] = ("wrong", fault) if fault else ("right", "")
        return results

    def bears_out(self, cause: str, source: str, record: Record) -> bool:
        if "cannot be located in" in cause:
            record = {"messages": PLAIN}
        texts = list(self.renderings(source, record))
        shown = [text for text in texts if not text.startswith("Failed: ")]
        if quoted := re.search(r"(?:chat template|plain conversation) \((.*)\)\.", cause):
            return any(text.startswith(f"Failed: {quoted[1]}") for text in texts)
        if "has a tool result, which the chat template leaves out" in cause:
            return not all(marker in shown[0] for marker in re.findall(r"result\w+", str(record)))
        if "has a turn of the role 'system', which the chat template leaves out" in cause:
            return "rule0x" not in shown[0]
        if "does not write each turn" in cause:
            return all(MARKER.findall(text) != MARKER.findall(str(PLAIN)) for text in shown)
        if "writes nothing that opens it" in cause:
            return bool(re.search(rf"{STOP.pattern}\s*said\dx", shown[0]))
        return False


def forms(messages: list[Record]) -> Iterator[list[Record]]:
    """As given, and with what a user of transformers must do by hand for some templates."""

    def changed(message: Record, content: str, encodes: bool) -> Record:
        message = {key: value for key, value in message.items() if key != "weight"}
        given = message["content"]
        if content == "other" and isinstance(given, str):
            message["content"] = [{"type": "text", "text": given}]
        elif content in ("other", message["role"]) and isinstance(given, list):
            message["content"] = "".join(part["text"] for part in given)
        if encodes and "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": function | {"arguments": json.dumps(function["arguments"])}}
                for call in message["tool_calls"]
                for function in [call["function"]]
            ]
        return message

    for order in orders(messages):
        for content in ("given", "other", "assistant", "user"):
            for encodes in (False, True):
                yield [changed(message, content, encodes) for message in order]


def orders(messages: list[Record]) -> Iterator[list[Record]]:
    """As given. For two calls, also with their results in order, and then with one call a turn."""
    yield messages
    if len(calls := messages[1].get("tool_calls", ())) == 2:
        asked, asking, *results = messages[:4]
        first, second = sorted(results, key=lambda result: result["tool_call_id"])
        yield [asked, asking, first, second, *messages[4:]]
        one, other = (asking | {"tool_calls": [call]} for call in calls)
        yield [asked, one, first, other, second, *messages[4:]]


def faults(runs: list[str], record: Record, chosen: str, ledger: Ledger) -> Iterator[str]:
    text, supervised = "".join(runs), MARKER.findall(" ".join(runs[1::2]))
    for marker in dict.fromkeys(MARKER.findall(json.dumps(record))):
        kind, number = re.split(r"(\d)", marker)[:2]
        is_chosen = kind in ("said", "thought", "tool", "value") and number in chosen
        if marker not in text:
            if not ledger.counts[COUNTS.get(kind, "turns_left_out")]:
                yield f"{marker} is left out, and not counted"
        elif (marker in supervised) != is_chosen:
            yield f"{marker} is {'not ' * is_chosen}supervised"
    is_swapped = 0 <= text.find("result1bx") < text.find("result1ax")
    if is_swapped and text.count("call0000b") < 2 and text.count('"tool_call_id": "1"') < 2:
        yield "the results are not in their calls' order, and no ids tell them apart"
    if re.search(r"""\\"city\\"|\{'city': 'value""", text):
        yield "the arguments are not encoded once, as JSON"
    for index in range(1, len(runs), 2):
        run, rest = runs[index], "".join(runs[index + 1 :])
        head, *others = MARKER.split(run)
        tail = others[-1] if others else run
        if not others and not (ledger.counts["tool_calls_left_out"] or STOP.fullmatch(run.strip())):
            yield f"{run[:60]!r} is supervised, and is no answer"
        # Muse and gpt-oss say whom an answer is for, and GigaChat calls after an empty text.
        if others and ROLE.search(STOP.split(head)[0].replace("to=user", "")):
            yield f"the header {head[:60]!r} is supervised"
        if ROLE.search(STOP.sub("", tail)):
            yield f"the next turn's header is supervised in {tail[-60:]!r}"
        if re.search(rf"{STOP.pattern}\Z", run):
            continue
        following = MARKER.split(rest)[0]
        if STOP.search(tail + following) and "<|START_OF_TURN_TOKEN|>" not in following[:23]:
            yield f"the answer is supervised up to {run[-40:]!r}, which is not its stop"
        elif not rest and not ledger.counts["answers_without_end"]:
            yield "the last answer has no stop, and that is not counted"


def main(folders: list[str]) -> int:
    is_wrong = False
    for folder in folders:
        sources = {p.stem: p.read_text("utf-8") for p in sorted(Path(folder).glob("*.jinja"))}
        checker, tally = Checker(sources.values()), Counter[tuple[str, str]]()
        for name, source in sources.items():
            remarks: dict[tuple[str, str], list[str]] = {}
            for case, (verdict, why) in checker.check(source).items():
                tally[case, verdict] += 1
                if verdict != "right":
                    remarks.setdefault((verdict, why), []).append(case)
            for (verdict, why), cases in remarks.items():
                print(f"{verdict}: {name} ({', '.join(cases)}): {why}")
        print(f"\n{folder}: {len(sources)} templates\n{'':16} right refused wrong")
        for case in CASES:
            right, refused, wrong = (tally[case, v] for v in ("right", "refused", "wrong"))
            print(f"{case:16} {right:5} {refused:7} {wrong:5}")
            is_wrong |= bool(wrong)
        is_wrong |= not sources
    return int(is_wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
