"""Watch an agent answer a question about a folder's files; needs no key and no network."""

import argparse
import asyncio
import contextlib
import json
import os
from collections import Counter
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import eventbus
from eventbus import LlmCompletion, Message, Prompt, ThreadPoolExecutor, TokenUsage, ToolRequest, traced
from eventbus._spans.conversation import common_length
from eventbus._text import escape
from eventbus.agent import AgentExecutor, Model, ScriptedModel
from eventbus.cli._options import POLICIES, add_masking_option
from eventbus.listeners import Printer, RunStats
from eventbus.recording import Recorder

# Keeps a real model's bill small, whatever it decides to do.
_MAX_TOKENS_A_REPLY, _MAX_TURNS = 200, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", metavar="FOLDER", help="the folder to read; by default, our own source")
    parser.add_argument("--record", metavar="FILE", help="append the events to this file, for show, explain and view")
    parser.add_argument("--long", action="store_true", help="a scripted run of 32 priced calls, to try explain on")
    add_masking_option(parser, "what content the trace and the file get", "masked")
    parser.add_argument("--base-url", metavar="URL", help="use a real model on this OpenAI-compatible server")
    parser.add_argument("--model", metavar="NAME", help="the real model's name; a key is read from EVENTBUS_API_KEY")


def run(args: argparse.Namespace) -> int:
    folder = Path(args.folder) if args.folder else Path(eventbus.__file__).parent
    os.listdir(folder)  # raises if it is no folder
    model, policy = _model(args), POLICIES[args.masking]
    agent = AgentExecutor(model, folder_tools(folder), name="librarian", max_iterations=_MAX_TURNS)
    stats = RunStats()
    replies: list[eventbus.Event] = []
    listeners: list[eventbus.Listener] = [
        *([] if args.long else [Printer(masking=policy)]),
        stats,
        eventbus.GenericEventListener(eventbus.LlmGenerationResponseEvent, replies.append),
    ]
    with contextlib.ExitStack() as stack:
        if args.record:
            listeners.append(stack.enter_context(Recorder(args.record, masking=policy)))
        if args.long:
            with eventbus.register_event_listeners(listeners, raise_errors=True):
                _review(folder)
            print(f"The model is scripted, counts four bytes as a token, and is priced as gpt-4o.\n\n{stats}\n")
            print("Next: eventbus", f"explain {escape(args.record)}" if args.record else "demo --long --record FILE")
            return 0
        if not args.base_url:
            print("The model is scripted and counts words as tokens.")
            print("The tools really read the folder, and one call is meant to fail.")
        print(f"Question: {QUESTION}\n")
        # Strict, so that a closed pipe ends the command.
        stack.enter_context(eventbus.register_event_listeners(listeners, raise_errors=True))
        try:
            result = asyncio.run(agent.run(QUESTION))
        except Exception as error:
            if not args.base_url or isinstance(error, BrokenPipeError):
                raise
            raise ValueError(f"the model call failed: {eventbus.REDACTED.apply(str(error))}") from error
    answer = result.answer if result.status == "finished" else f"none after {_MAX_TURNS} turns"
    print(f"\nAnswer: {escape(answer)}\n\n{stats}\n\nThe last reply as a tracing dict ({args.masking}):")
    print(json.dumps(replies[-1].to_tracing_info(masking=policy), indent=2))
    if args.record:
        print(f"\nRecorded. Next: eventbus show {escape(args.record)}")
    return 0


def _model(args: argparse.Namespace) -> Model:
    if bool(args.base_url) != bool(args.model):
        raise argparse.ArgumentError(None, "--base-url and --model go together")
    if not args.base_url:
        return ScriptedModel([_survey, lambda prompt: _reply(prompt, _answer(prompt), [])])
    if args.long:
        raise argparse.ArgumentError(None, "--long is scripted, so it takes no --base-url")
    from eventbus.integrations.openai import OpenAIModel

    key = os.environ.get("EVENTBUS_API_KEY")
    return OpenAIModel(args.model, base_url=args.base_url, api_key=key, temperature=0, max_tokens=_MAX_TOKENS_A_REPLY)


QUESTION = "Which file in this folder has the most lines?"
MAX_FILES = 2000
MAX_BYTES = 4 * 1024 * 1024
_BATCHES = 2


def _visible_files(folder: Path) -> list[Path]:
    def walk() -> Any:
        for directory, children, names in os.walk(folder):
            children[:] = sorted(name for name in children if not name.startswith((".", "__pycache__")))
            paths = (Path(directory, name) for name in sorted(names) if not name.startswith("."))
            # A link may leave the folder, and a pipe may never end.
            yield from (path for path in paths if os.path.isfile(path) and not os.path.islink(path))

    return list(islice(walk(), MAX_FILES))


def folder_tools(folder: Path) -> list[Callable[..., Any]]:
    @traced
    def count_lines(paths: list[Path]) -> dict[str, int]:
        counts = {path.relative_to(folder).as_posix(): _line_count(path) for path in paths}
        return {name: count for name, count in counts.items() if count is not None}

    def count_files() -> dict[str, int]:
        """Count the folder's files by extension."""
        return dict(Counter(path.suffix or "(none)" for path in _visible_files(folder)).most_common(8))

    def longest_files() -> dict[str, Any]:
        """Find the text files with the most lines."""
        files, counts = _visible_files(folder), Counter[str]()
        with ThreadPoolExecutor(_BATCHES) as pool:
            for batch in pool.map(count_lines, [files[start::_BATCHES] for start in range(_BATCHES)]):
                counts.update(batch)
        return {"lines": dict(counts.most_common(3)), "read": len(counts), "seen": len(files)}

    def read_file(name: str) -> str:
        """Read the start of one of the folder's files."""
        if folder / name not in _visible_files(folder):  # also keeps a real model inside the folder
            raise FileNotFoundError(f"the folder has no file {name!r}")
        return _start_of(folder / name, 400)

    return [count_files, longest_files, read_file]


def _start_of(path: Path, length: int) -> str:
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read(length)


def _line_count(path: Path) -> int | None:
    """None for a file that is unreadable, binary or too large."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError:
        return None
    if len(data) > MAX_BYTES:
        return None
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = data.decode("utf-16", errors="replace").encode()
    return None if b"\0" in data else len(data.splitlines())


def _survey(prompt: Prompt) -> LlmCompletion:
    missing = ToolRequest("read_file", {"name": "no such file"})
    return _reply(prompt, "", [ToolRequest("count_files"), ToolRequest("longest_files"), missing])


def _reply(prompt: Prompt, text: str, requests: list[ToolRequest]) -> LlmCompletion:
    # A script has no tokens, so words stand in for them.
    usage = TokenUsage(len(str(prompt).split()), len(text.split()) + len(requests))
    return LlmCompletion(Message(text, "assistant", requests), usage, "tool_calls" if requests else "stop")


def _answer(prompt: Prompt) -> str:
    found = json.loads(str(prompt.messages[-2]))
    if not found["lines"]:
        return "The folder has no readable text files."
    name, lines = next(iter(found["lines"].items()))
    answer = f"{name} has the most lines: {lines}. I read {found['read']} of {found['seen']} files."
    if found["read"] < found["seen"]:
        answer += f" The others are binary, unreadable or over {MAX_BYTES // 2**20} MiB."
    return answer + (f" I stopped looking after {MAX_FILES} files." if found["seen"] == MAX_FILES else "")


def _review(folder: Path) -> None:
    """A loop with two common mistakes: a whole file stays in the history, and the system prompt changes midway."""
    files = sorted(_visible_files(folder), key=lambda path: -path.stat().st_size) or [Path(__file__)]
    tools = [eventbus.Tool(name, f"Read {name[5:]} of a file.") for name in ("read_start", "read_all")]
    rules, history, sent = "Read before you judge, and name each file. " * 100, [Message("Review this folder.")], ""
    with eventbus.agent_span("reviewer"):
        for step, path in enumerate(islice(cycle(files), 32), 1):
            messages = [Message(f"You have {'little' if step >= 20 else 'much'} time. {rules}", "system"), *history]
            before, sent = sent, "".join(f"{one.role}: {one} {one.tool_requests}" for one in messages)
            # As OpenAI does, it caches the start that a prompt shares with the last, from 1,024 tokens on.
            shared = common_length(before, sent) // 4
            request = ToolRequest("read_all" if step == 5 else "read_start", {"name": path.name})
            history.append(Message("", "assistant", [request]) if step < 32 else Message("It reads well.", "assistant"))
            with eventbus.llm_span(eventbus.LlmModel("gpt-4o", "openai"), Prompt(messages, tools)) as call:
                call.set_result(LlmCompletion(history[-1], TokenUsage(len(sent) // 4, 40, shared * (shared >= 1024))))
            if step < 32:
                with eventbus.tool_span(request.name, request) as tool:
                    tool.set_result(text := _start_of(path, 48_000 if step == 5 else 600))
                history.append(Message(text, "tool", tool_result=eventbus.ToolResult(text, request.tool_request_id)))
