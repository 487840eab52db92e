"""Watch an agent answer a question about a folder's files; needs no key and no network."""

import argparse
import asyncio
import contextlib
import errno
import json
import os
from pathlib import Path

import eventbus
from eventbus._text.terminal import escape
from eventbus.agent import AgentExecutor, Model
from eventbus.cli._demo_agent import QUESTION, folder_tools, scripted_model
from eventbus.cli._options import POLICIES
from eventbus.listeners import Printer, RunStats
from eventbus.recording import Recorder

# Keeps a real model's bill small, whatever it decides to do.
_MAX_TOKENS_A_REPLY, _MAX_TURNS = 200, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", metavar="FOLDER", help="the folder to read; by default, eventbus's own source"
    )
    parser.add_argument(
        "--record", metavar="FILE", help="also append the events to this file, for show, stats and view"
    )
    parser.add_argument("--masking", choices=POLICIES, default="masked", help="what content the trace and the file get")
    parser.add_argument("--base-url", metavar="URL", help="use a real model on this OpenAI-compatible server")
    parser.add_argument(
        "--model", metavar="NAME", help="the real model's name; its key, if any, is read from EVENTBUS_API_KEY"
    )


def run(args: argparse.Namespace) -> int:
    folder = Path(args.folder) if args.folder else Path(eventbus.__file__).parent
    if not folder.is_dir():
        code = errno.ENOTDIR if folder.exists() else errno.ENOENT
        raise OSError(code, os.strerror(code), str(folder))
    model, policy = _model(args), POLICIES[args.masking]
    agent = AgentExecutor(model, folder_tools(folder), name="librarian", max_iterations=_MAX_TURNS)
    stats = RunStats()
    replies: list[eventbus.Event] = []
    listeners: list[eventbus.Listener] = [
        Printer(masking=policy),
        stats,
        eventbus.GenericEventListener(eventbus.LlmGenerationResponseEvent, replies.append),
    ]
    with contextlib.ExitStack() as stack:
        if args.record:
            listeners.append(stack.enter_context(Recorder(args.record, masking=policy)))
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
        return scripted_model()
    from eventbus.integrations.openai import OpenAIModel

    key = os.environ.get("EVENTBUS_API_KEY")
    return OpenAIModel(args.model, base_url=args.base_url, api_key=key, temperature=0, max_tokens=_MAX_TOKENS_A_REPLY)
