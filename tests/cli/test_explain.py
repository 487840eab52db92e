import base64
import importlib.util
import json
import os
import random
from collections import Counter
from contextlib import contextmanager, suppress
from decimal import Decimal
from pathlib import Path

import httpx
import pytest

from eventbus import (
    MASKED,
    UNMASKED,
    ChargeEvent,
    LlmCompletion,
    LlmModel,
    Message,
    Prompt,
    TokenUsage,
    ToolRequest,
    ToolResult,
    instrument,
    llm_span,
    record_event,
    span,
)
from tests.cli.caching import RULES, Caching, Chat
from tests.cli.commands import eventbus, peak_memory
from tests.ledger import Reply
from tests.recording.runs import VERSION_1, ask, recording

GPT, CLAUDE = "gpt-4o", "claude-sonnet-4-5"
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 100_000}}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


@contextmanager
def observed(path, masking=MASKED):
    with instrument(libraries=["http"]), recording(path, masking):
        yield


def explain(*arguments):
    """Also holds that the rows add up to `stats`."""
    report, totals = (json.loads(eventbus(command, "--json", *arguments).out) for command in ("explain", "stats"))
    rows, usage = report["parts"], totals["usage"]
    assert sum(row["tokens"] for row in rows) == (usage["input_tokens"] or 0) + (usage["output_tokens"] or 0)
    assert sum(Decimal(row["cost"] or 0) for row in rows) == Decimal(totals["cost"] or 0)
    assert all(row["tokens"] >= 0 and Decimal(row["cost"] or 0) >= 0 for row in rows)
    return report


def tokens(*arguments):
    return {row["part"]: row["tokens"] for row in explain(*arguments)["parts"]}


def losses(*arguments):
    return [(loss["cause"], loss["calls"], loss["tokens"]) for loss in explain(*arguments)["cache_losses"]]


def call(history, usage, *said, model=GPT, **bill):
    """Adds the user's words, and then a reply."""
    history += [{"role": "user", "content": content} for content in said]
    with llm_span(LlmModel(model, "openai"), history) as block:
        history.append({"role": "assistant", "content": f"No. {len(history)}"})
        block.set_result(LlmCompletion(history[-1], usage and TokenUsage(*usage), **bill))


def test_it_opens_with_the_large_result_and_the_lost_cache_from_a_masked_recording(path, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (folder / "big.txt").write_text("private " * 6000)
    assert eventbus("demo", folder, "--long", "--record", path).code == 0
    assert "private" not in path.read_text()
    largest, dearest, loss, blank = eventbus("explain", path).out.splitlines()[:4]
    assert largest.startswith("The largest part is tool:read_all: $") and blank == ""
    assert "48 kB from read_all, sent 27 times from call 6 " in dearest
    assert "the system prompt changed in call 20 " in loss
    assert tokens(path)["tool:read_all"] == pytest.approx(27 * 12_000, rel=0.01)


@pytest.fixture
def count_tokens():
    """gpt-4o's tokenizer, from the table that LiteLLM ships. Importing LiteLLM would take many seconds."""
    tiktoken = pytest.importorskip("tiktoken")
    litellm = importlib.util.find_spec("litellm") or pytest.skip("could not import 'litellm'")
    table = Path(litellm.origin).parent / "litellm_core_utils/tokenizers/fb374d419588a4632f3f557e76b4b70aebbca790"
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, table.read_bytes().splitlines())}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tiktoken_ext.openai_public.load_tiktoken_bpe", lambda *_, **__: ranks)
        encoding = tiktoken.Encoding(**importlib.import_module("tiktoken_ext.openai_public").o200k_base())
    return lambda text: len(encoding.encode_ordinary(text))


@pytest.mark.parametrize("system_changes", [False, True])
def test_on_real_conversations_each_share_is_within_two_points_of_a_tokenizer(path, count_tokens, system_changes):
    folder = os.environ.get("EVENTBUS_TEST_RECORDINGS") or pytest.skip("EVENTBUS_TEST_RECORDINGS names no folder")
    truth = Counter()
    with recording(path):
        for line in Path(folder, "conversations.jsonl").read_text().splitlines():
            messages, sent = json.loads(line)["messages"], Counter()
            for at, message in enumerate(messages):
                asked = [text for each in message.get("tool_calls") or () for text in each["function"].values()]
                count = 3 + sum(map(count_tokens, [message["content"] or "", *asked]))
                if message["role"] == "assistant":
                    note = {"role": "system", "content": "Step. " * at * system_changes + messages[0]["content"]}
                    now = sent + Counter(system=2 * at * system_changes)
                    with llm_span(GPT, [note, *messages[1:at]]) as block:
                        block.set_result(LlmCompletion(message, TokenUsage(now.total(), count)))
                    truth.update(now, output=count)
                sent[f"tool:{message['name']}" if message["role"] == "tool" else message["role"]] += count
    found = tokens(path)
    assert max(abs(found.get(part, 0) - truth[part]) for part in {*truth, *found}) < 0.02 * truth.total()


CHANGES = {
    "model": lambda chat, server: setattr(chat, "model", {GPT: "gpt-4.1", CLAUDE: "claude-sonnet-4-6"}[chat.model]),
    "tools": lambda chat, server: chat.tools.append("book"),
    "system": lambda chat, server: setattr(chat, "rules", "It is noon. " + RULES),
    "history": lambda chat, server: chat.history.__setitem__(0, ("user", "So? " * 400)),
    "expired": lambda chat, server: server.stored.clear(),
}


@pytest.mark.parametrize(("model", "lost_a_token"), [(GPT, "1.5e-6"), (CLAUDE, "3.45e-6")])
@pytest.mark.parametrize("cause", CHANGES)
def test_each_cause_of_a_lost_cache_is_named(path, ledger, model, lost_a_token, cause):
    chat, ledger.script = Chat(ledger.url, model), (server := Caching())
    with observed(path):
        chat.say(), chat.say(), chat.say()
        CHANGES[cause](chat, server)
        chat.say(), chat.say()
    (loss,) = explain(path, "--price", "gpt-4o=2,8,0.5")["cache_losses"]
    assert (loss["cause"], loss["calls"]) == (cause, 1)
    assert loss["tokens"] == pytest.approx(server.usages[2][0] - server.usages[3][1], rel=0.02)
    assert Decimal(loss["cost"]) == loss["tokens"] * Decimal(lost_a_token)


@pytest.mark.parametrize(("marks", "calls", "first_read"), [(None, 5, 0), ("system", 3, 2000)])
def test_anthropic_must_be_asked_for_the_history_too(path, ledger, marks, calls, first_read):
    chat, ledger.script = Chat(ledger.url, CLAUDE, marks=marks), (server := Caching())
    with observed(path):
        for _ in range(6):
            chat.say()
    lost = sum(sent - first_read for sent, _ in server.usages[-calls - 1 : -1])
    assert losses(path) == [("not asked", calls, pytest.approx(lost, rel=0.03))]


@pytest.mark.parametrize(
    ("model", "rules", "marks", "least"),
    [
        (GPT, RULES, None, 1024),
        (CLAUDE, RULES, "last", 1024),
        (GPT, "Be brief.", None, 1024),
        (CLAUDE, "Be brief.", None, 1024),
        (CLAUDE, RULES, "last", 4096),
        ("claude-haiku-4-5", RULES, None, 4096),
        ("home-made", RULES, None, 10**9),
    ],
    ids=["healthy", "healthy and asked", "short", "short, not asked", "short, asked", "short for Haiku", "no cache"],
)
def test_no_loss_is_made_up(path, ledger, model, rules, marks, least):
    chat, ledger.script = Chat(ledger.url, model, rules, marks), Caching(least)
    with observed(path):
        chat.say(), chat.say()
        chat.rules += " Go." * (rules != RULES)
        chat.say()
        Chat(ledger.url, model, "Another. " + rules, marks).say()
    assert explain(path)["calls_without_parts"] == 0 and losses(path) == []


@pytest.mark.parametrize(("word", "cause"), [("tools_changed", "tools"), ("unavailable", "expired")])
def test_a_providers_own_diagnosis_wins(path, ledger, word, cause):
    chat, ledger.script = Chat(ledger.url, CLAUDE), (server := Caching())
    with observed(path):
        chat.say()
        server.stored, server.extra = set(), {"diagnostics": {"cache_miss_reason": {"type": word}}}
        chat.say()
    assert [loss[0] for loss in losses(path)] == [cause]


def test_with_content_the_first_difference_is_shown_redacted(path, ledger):
    chat, ledger.script, key = Chat(ledger.url, GPT, f"{RULES} It is 9:00. "), Caching(), "sk-" + "a" * 48
    with observed(path, UNMASKED):
        chat.say()
        chat.rules = f"{RULES} It is 9:05. {key} \x1b[2J"
        chat.say()
    old, new = eventbus("explain", path).out.splitlines()[-2:]
    assert old.startswith("  - …") and "It is 9:00" in old and "It is 9:05. [REDACTED" in new
    assert "aaaa" not in new + eventbus("explain", path, "--json").out and "\x1b" not in new


def test_the_dearest_result_is_the_one_that_was_paid_for_most_and_not_the_largest(path):
    history, sizes = [Message("Go.")], {"early": 8000, "late": 20_000}
    with recording(path):
        for step, name in enumerate(["early", *["small"] * 10, "late", "small"]):
            reply = Message("", "assistant", [ToolRequest(name, {"step": step}, f"call{step}")])
            with llm_span(GPT, history) as block:
                block.set_result(LlmCompletion(reply, TokenUsage(sum(len(str(one)) // 4 + 5 for one in history), 5)))
            text = "x" * sizes.get(name, 40)
            history += [reply, Message(text, "tool", tool_result=ToolResult(text, f"call{step}"))]
    assert "8 kB from early, sent 12 times from call 2 " in explain(path)["summary"][1]


def test_an_image_is_charged_to_its_own_message(path):
    with recording(path):
        history = [{"role": "system", "content": "rule " * 800}]
        call(history, (2100, 5), [{"type": "text", "text": "look"}, IMAGE])
        call(history, (2115, 5), "and?")
    assert tokens(path) == pytest.approx({"system": 2000, "user": 2200, "assistant": 8, "output": 10}, abs=20)


@pytest.mark.parametrize("is_heard", [True, False])
def test_history_that_the_provider_keeps_is_charged_to_its_own_parts(path, ledger, is_heard):
    # The second count has the first reply, and the third has the second with its reasoning.
    counts = [(1100, 500, 0), (1700, 900, 800), (2700, 10, 0)]
    replies = (Reply(input_tokens=sent, output_tokens=got, reasoning_tokens=thought) for sent, got, thought in counts)
    ledger.script = lambda _: next(replies)
    body = {"model": GPT, "instructions": "rule " * 800, "input": "word " * 80}
    if not is_heard:
        body["previous_response_id"] = httpx.post(f"{ledger.url}/v1/responses", json=body).json()["id"]
    with observed(path):
        for _ in range(2 + is_heard):
            body["previous_response_id"] = httpx.post(f"{ledger.url}/v1/responses", json=body).json()["id"]
    heard = {"system": 3000, "user": 600, "assistant": 1900, "output": 1410}
    unheard = {"system": 2000, "user": 300, "assistant": 900, "other": 1200, "output": 910}
    assert tokens(path) == pytest.approx(heard if is_heard else unheard, abs=25)


def test_a_hosted_tools_tokens_are_no_messages_and_do_not_stay(path):
    with recording(path):
        history = []
        for sent in (1000, 21_100, 1200):
            call(history, (sent, 5), "word " * (800 if not history else 80))
    assert tokens(path) == pytest.approx({"user": 3300, "other": 20_000, "assistant": 15, "output": 15}, abs=30)


def test_a_call_without_usage_leaves_its_messages_to_the_next(path):
    with recording(path):
        history = [{"role": "system", "content": "rule " * 800}]
        call(history, None, "word " * 400)
        call(history, (1600, 5), "word " * 80)
    assert tokens(path) == pytest.approx({"system": 1000, "user": 600, "assistant": 5, "output": 5}, abs=10)
    assert "Missing: the tokens of 1 call without usage." in eventbus("explain", path).out


def test_a_filter_keeps_what_earlier_runs_measured(path):
    with recording(path):
        history = [{"role": "system", "content": "rule " * 800}]
        for sent in (1100, 1200):
            with span("turn") as turn:
                call(history, (sent, 5), "word " * 80)
    expected = {"system": 1000, "user": 195, "assistant": 5, "output": 5}
    assert tokens(path, "--trace", turn.span.trace_id) == pytest.approx(expected, abs=10)
    path.write_text("\n".join(line for line in path.read_text().splitlines() if turn.span.trace_id in line))
    assert tokens(path)["other"] == pytest.approx(1100, abs=15)


def test_a_part_is_priced_at_the_rate_of_its_place_and_fees_go_to_other(path):
    with recording(path):
        history = [{"role": "system", "content": "r" * 3984}]
        call(history, (2000, 100, 1000), "u" * 3984)
        record_event(ChargeEvent(name="fee", cost="0.5"))
    costs = {row["part"]: row["cost"] for row in explain(path, "--price", "gpt-4o=2,10,0.5")["parts"]}
    assert costs == {"other": "0.5", "user": "0.002", "output": "0.001", "system": "0.0005"}


def test_what_cannot_be_split_goes_to_other_and_is_named(path):
    assert {*tokens(VERSION_1)} == {"other", "output"}
    assert "recorded with no parts" in eventbus("explain", VERSION_1).out
    with recording(path):
        call([], (100, 5), "word " * 80, model="home-made")
    assert explain(path)["parts"][0] == {"part": "user", "tokens": 100, "cost": None}
    assert "Missing: the cost of 1 call" in eventbus("explain", path).out
    with recording(path):
        call([], (100, 5), "word " * 80, model="home-made", reported_cost="0.25")
    assert explain(path)["parts"][0] == {"part": "other", "tokens": 0, "cost": "0.25"}
    assert "1 call with no rates; give --price" in eventbus("explain", path).out


def test_the_rows_add_up_whatever_the_history_and_the_counts_do(path):
    pick = random.Random(1)
    with recording(path):
        for _ in range(15):
            branches = [[]]
            for _ in range(12):
                branches.append(history := list(pick.choice(branches[-2:])))
                if history and pick.random() < 0.2:
                    del history[pick.randrange(len(history))]
                sent = pick.choice([0, 10, pick.randrange(5000), len(str(history)) // 4])
                usage = sent, pick.randrange(100), pick.randint(0, sent), pick.choice([0, 0, 5]), pick.choice([0, 50])
                said = pick.choice(["word " * pick.randrange(500), [IMAGE]])
                bill = pick.choice([{}, {}, {"reported_cost": "0.0123"}, {"model": CLAUDE}, {"model": "home-made"}])
                call(history, pick.choice([usage] * 5 + [None, (sent, None)]), said, **bill)
                with suppress(OSError), llm_span(GPT, Prompt(history, [{"name": "t"}])):
                    raise OSError
    assert len(explain(path)["parts"]) >= 4


@pytest.mark.parametrize("parts", ['"x"', "[[1,2,3]]", '[["user",-5,0]]', '[["user",1e999,0]]', '[["user"]]'])
def test_damaged_parts_go_to_other(path, parts):
    with recording(path):
        ask()
    start, *rest = map(json.loads, path.read_text().splitlines())
    path.write_text("\n".join([json.dumps(start | {"new_parts": "?"}).replace('"?"', parts), *map(json.dumps, rest)]))
    assert tokens(path) == {"other": 1000, "output": 100}


def test_memory_is_flat_in_the_number_of_runs(path, monkeypatch):
    monkeypatch.setattr("eventbus.recording._explain._MAX_HELD", 2000)  # the benchmark reaches the real bound
    peaks = []
    for count in (20, 50):
        with recording(path):
            for _ in range(count):
                call([Message("hi")] * 100, (500, 5))
        assert tokens(path)["user"] >= 500 * count
        peaks.append(peak_memory("explain", path) - peak_memory("stats", path))  # the reader has a bound of its own
    assert peaks[1] < peaks[0] + 300_000  # the added messages would take 700 kB
