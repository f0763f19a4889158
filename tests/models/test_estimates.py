"""The offline estimate of input tokens, against real tokenizers."""

import functools
import json
import random
import subprocess
import sys
from typing import Literal

import pytest
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from support.mixed_text import GENERATORS, PROSE, make_mixed_text
from support.provider import Provider
from tokenizers import Tokenizer

from delta_agents.models.bounds import compute_message_bound, compute_preamble_bound
from delta_agents.models.estimates import (
    estimate_message_tokens,
    estimate_preamble_tokens,
    estimate_text_tokens,
)
from delta_agents.models.messages import Message, ToolCall, ToolSpec
from delta_agents.models.providers.strict import build_strict_tool
from delta_agents.testing import ScriptedModel

GPT2 = "openai-community/gpt2"
TOKENIZER_NAMES = [
    GPT2,
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    # The table of token counts was built without these two.
    "google-bert/bert-base-multilingual-cased",
    "openai/whisper-tiny",
]


class Return(BaseModel):
    order_id: str = Field(description="The order that the customer wants to send back.")
    reason: Literal["damaged", "late", "other"] = Field(description="Why they are returning it.")
    quantity: int = Field(1, description="How many items come back.")


TOOL = ToolSpec("start_return", "Start the return of an order.", Return.model_json_schema())
TOOL_JSON = json.dumps(
    {"name": TOOL.name, "description": TOOL.description, "parameters": TOOL.parameters}
)


@functools.cache
def load_tokenizer(name):
    # The HTTP client overflows on a timeout of years, which some environments configure.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 150)
    return Tokenizer.from_pretrained(name).compile()


def count_tokens(name, text):
    tokenizer = load_tokenizer(name)
    return len(tokenizer.encode(text).ids) - len(tokenizer.encode("").ids)


@pytest.mark.parametrize("name", TOKENIZER_NAMES)
def test_estimate_is_never_below_a_real_tokenizer(name):
    for kind, generate in {**GENERATORS, "mixed": make_mixed_text}.items():
        rng = random.Random(kind)
        for _ in range(500 if kind == "mixed" else 15):
            text = generate(rng)
            # Some chat templates write a message as a JSON string.
            for rendered in (text, json.dumps(text, ensure_ascii=False)):
                assert estimate_text_tokens(text) >= count_tokens(name, rendered), (kind, text)


@pytest.mark.parametrize("name", TOKENIZER_NAMES)
def test_preamble_estimate_covers_instructions_and_tools(name):
    token_count = count_tokens(name, "\n".join([PROSE["en"], *[TOOL_JSON] * 10]))
    assert estimate_preamble_tokens(PROSE["en"], [TOOL] * 10) >= token_count


def test_estimate_is_within_twice_gpt2_on_english_and_tool_schemas():
    assert estimate_text_tokens(PROSE["en"]) <= 1.6 * count_tokens(GPT2, PROSE["en"])
    assert estimate_preamble_tokens("", [TOOL] * 10) <= 2 * count_tokens(GPT2, TOOL_JSON * 10)


@pytest.mark.parametrize("kind", ["digits", "random_letters", "prose_zh", "emoji"])
def test_text_that_tokenizes_badly_counts_as_bytes(kind):
    text = GENERATORS[kind](random.Random(kind))
    assert estimate_text_tokens(text) >= len(text.encode())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text() | st.randoms(use_true_random=False).map(make_mixed_text))
def test_estimate_is_never_above_the_byte_bound(text):
    message = Message("assistant", text, [ToolCall("search", json.dumps({"query": text}), "c1")])
    assert 0 < estimate_message_tokens(message) <= compute_message_bound(message)
    tools = [ToolSpec("search", text, {"type": "object", "description": text})]
    assert 0 < estimate_preamble_tokens(text, tools) <= compute_preamble_bound(text, tools)


def test_message_estimate_includes_the_arguments_of_each_call():
    arguments = json.dumps({"note": PROSE["en"]})
    message = Message("assistant", calls=[ToolCall("save", arguments, "c1")] * 3)
    assert 3 * count_tokens(GPT2, arguments) < estimate_message_tokens(message)
    assert estimate_message_tokens(message) < compute_message_bound(message) / 2


@pytest.mark.parametrize("wire", ["chat", "responses"])
def test_model_estimate_includes_the_hidden_prompt_and_strict_schemas(wire):
    with Provider([]) as provider:
        model = provider.create_model(wire, host="openai", hidden_prompt_tokens=300)
    expected = 300 + estimate_preamble_tokens(PROSE["en"], [build_strict_tool(TOOL)])
    assert model.estimate_preamble_tokens(PROSE["en"], (TOOL,)) == expected


def test_model_estimate_keeps_what_an_override_of_the_bound_adds():
    class LongTemplateModel(ScriptedModel):
        def preamble_tokens(self, instructions, tools):
            return super().preamble_tokens(instructions, tools) + 5000

    expected = 5000 + estimate_preamble_tokens(PROSE["en"], [TOOL])
    assert LongTemplateModel([]).estimate_preamble_tokens(PROSE["en"], (TOOL,)) == expected


def test_model_estimate_does_not_reduce_an_exact_count():
    class ExactModel(ScriptedModel):
        def preamble_tokens(self, instructions, tools):
            return count_tokens(GPT2, instructions)

    expected = count_tokens(GPT2, PROSE["en"])
    assert ExactModel([]).estimate_preamble_tokens(PROSE["en"], ()) == expected


def test_table_is_read_on_first_use_and_needs_no_tokenizer():
    program = """
import sys
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
from delta_agents.models.estimates import estimate_text_tokens
count_reads = lambda: sum(path.endswith("token_counts.txt") for path in opened)
print(count_reads())
estimate_text_tokens("one"), estimate_text_tokens("two")
print(count_reads(), "tokenizers" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["0", "1", "False"]
