"""The templates that TRL ships, and a small one of each awkward kind, by the project's own check."""

import dataclasses
import importlib.util
import re
import runpy
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import pytest

from tokpack import TokpackError

from support import ROOT

script = SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/check_templates.py")))
TRL = importlib.util.find_spec("trl")


def templates_in(folder):
    return {path.stem: path.read_text("utf-8") for path in sorted(folder.glob("*.jinja"))}


STOCK = templates_in(Path(TRL.origin).parent / "chat_templates") if TRL else {}
KINDS = templates_in(Path(__file__).parent / "templates/kinds")
CALL = '{"name": "tool1ax", "arguments": {"city": "value1ax"}}'
# The differences from transformers' assistant mask that docs/chat-templates.md gives reasons for.
ONLY_THEIRS = re.compile(r"\s*(</s>)?|(<assistant>|<\|start\|>assistant)?(</?think>)?\s*")
ONLY_OURS = re.compile(r"(\s|</?think>|<\|channel>thought|<channel\|>|thought\dx)*")


@pytest.fixture(scope="module")
def checker():
    return script.Checker([*STOCK.values(), *KINDS.values()])


def answers(checker, source, case):
    return checker.runs(checker.encoding(source), script.CASES[case][0])[1][1::2]


def differences_from_generation_marks(checker, source, record):
    ids, runs, _ = checker.runs(checker.encoding(source), record)
    ours = [i % 2 for i, run in enumerate(runs) for _ in checker.reference.encode(run)]
    settings = {"tools": record.get("tools"), "return_assistant_tokens_mask": True}
    for messages in script.forms(record["messages"]):
        try:
            theirs = checker.apply(messages, chat_template=source, **settings)
        except Exception:
            continue
        if theirs["input_ids"] == ids:
            tokens = zip(ids, ours, theirs["assistant_masks"], strict=True)
            return [
                (side, checker.reference.decode([token[0] for token in run]))
                for side, run in groupby(tokens, lambda token: token[1] - token[2])
                if side
            ]
    pytest.fail("No form of the record gives these ids in transformers.")


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_template_is_masked_rightly_or_refused_for_a_true_cause(checker, name):
    results = checker.check(source := STOCK[name])
    assert {case: why for case, (verdict, why) in results.items() if verdict == "wrong"} == {}
    assert results["plain turns"] == results["a marked turn"] == ("right", "")
    for case in ("plain turns", "reasoning", "a tool call"):
        if re.search(r"\{%-?\s*generation", source) and results[case][0] == "right":
            record = script.CASES[case][0]
            differences = differences_from_generation_marks(checker, source, record)
            if name == "smollm3":  # Its tags cover this header, unlike those of its later versions.
                header = "<|im_start|>assistant\n"
                differences = [
                    (side, text.removeprefix(header) if side < 0 else text)
                    for side, text in differences
                ]
            if checker.runs(checker.encoding(source), record)[2].counts["tool_calls_left_out"]:
                # The call's turn is empty, so only its end is left.
                side, text = differences.pop(0)
                assert side < 0 and script.STOP.fullmatch(text.strip())
            for side, text in differences:
                assert (ONLY_OURS if side > 0 else ONLY_THEIRS).fullmatch(text)


@pytest.mark.parametrize(
    ("kind", "call", "answer"),
    [
        ("closes_after_other_text", f"{CALL}\n<|end|>", "said2x\n<|end|>"),
        ("always_prompts", f"<|act|>[{CALL}]<|acted|><|eot|>", "<|say|>said2x<|said|><|eot|>"),
        ("quotes_its_marks", f"{CALL}<|im_end|>", "said2x<|im_end|>"),
        (
            "role_for_calls",
            f"<|message_sep|>\ncall<|role_sep|>\n{CALL}<|message_sep|>",
            "said2x<|message_sep|>",
        ),
        ("needs_tools", 'tool1ax{"city": "value1ax"}<|im_end|>', "said2x<|im_end|>"),
        (
            "results_inside_the_turn",
            f"<|tools_prefix|>[{CALL}]<|tools_suffix|>",
            "said2x<|bot_end|>",
        ),
    ],
)
def test_each_awkward_kind_of_template_is_masked(checker, kind, call, answer):
    assert set(checker.check(KINDS[kind]).values()) == {("right", "")}
    assert answers(checker, KINDS[kind], "a tool call")[:2] == [call, answer]


def test_a_template_that_leaves_out_results_is_refused_for_that(checker):
    with pytest.raises(TokpackError, match="tool result, which the chat template leaves out"):
        answers(checker, KINDS["leaves_out_results"], "a tool call")


def test_a_record_with_tools_gets_the_template_for_tools(checker):
    templates = {"default": KINDS["role_for_calls"], "tool_use": KINDS["needs_tools"]}
    tokenizer = dataclasses.replace(checker.tokenizer, chat_templates=templates)
    encoding = script.ChatEncoding(tokenizer=tokenizer)
    for columns, end in [({}, "<|message_sep|>"), (script.TOOLS, "<|im_end|>")]:
        _, runs, _ = checker.runs(encoding, {"messages": script.PLAIN} | columns)
        assert runs[1::2] == [f"said1x{end}", f"said2x{end}"]


@pytest.mark.skipif(not TRL, reason="TRL is not installed.")
def test_a_header_between_the_channels_of_one_turn_is_the_models_own(checker):
    assert answers(checker, STOCK["gptoss"], "reasoning")[-1] == (
        "<|channel|>analysis<|message|>thought2x<|end|>"
        "<|start|>assistant<|channel|>final<|message|>said2x<|return|>"
    )


@pytest.mark.skipif(not TRL, reason="TRL is not installed.")
def test_turns_that_a_template_runs_together_are_not_supervised_apart(checker):
    asking, result = script.exchange(1, "a", "said1x")
    record = {"messages": [script.user(1), asking | {"weight": 0}, result, script.answer(2)]}
    with pytest.raises(TokpackError, match="turns 2 and 4, which the chat template runs together"):
        checker.runs(checker.encoding(STOCK["gemma4_v5"]), record)


@pytest.mark.skipif(not TRL, reason="TRL is not installed.")
def test_a_name_that_is_repeated_above_a_result_is_no_call_even_if_ids_recur(checker):
    messages = [script.user(1), *script.exchange(1, "a"), *script.exchange(2, "a")]
    record = {"messages": [*messages, script.answer(3)]}
    _, runs, ledger = checker.runs(checker.encoding(STOCK["muse_glimmer"]), record)
    assert list(script.faults(runs, record, "123", ledger)) == []


@pytest.mark.parametrize(
    ("runs", "fault"),
    [
        (["asked1x<|bot|>", "said1x", "<|eot|>"], "not its stop"),
        (["", "asked1x<|bot|>said1x<|eot|>"], "asked1x is supervised"),
        (["asked1x<|bot|>said1x", "<|eot|>"], "said1x is not supervised"),
        (["asked1x", "<|assistant|>said1x<|eot|>"], "the header"),
        (["<|bot|>", "said1x<|eot|>"], "asked1x is left out"),
        (["asked1x<|bot|>", "said1x<|eot|>", "<|bot|>", "<|plan|>"], "is no answer"),
    ],
)
def test_the_check_sees_a_wrong_mask(runs, fault):
    found = script.faults(runs, {"messages": script.PLAIN[:2]}, "1", script.Ledger())
    assert fault in next(found)
