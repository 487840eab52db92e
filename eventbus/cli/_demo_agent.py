"""The demo's agent: real tools over a real folder, and a script in place of a model."""

import json
import os
import stat
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from eventbus import LlmCompletion, Message, Prompt, ThreadPoolExecutor, TokenUsage, ToolRequest, traced
from eventbus.agent import ScriptedModel

QUESTION = "Which file in this folder has the most lines?"
MAX_FILES = 2000
MAX_BYTES = 4 * 1024 * 1024
_BATCHES = 2


def folder_tools(folder: Path) -> list[Callable[..., Any]]:
    def visible_files() -> list[Path]:
        def walk() -> Any:
            for directory, children, names in os.walk(folder):
                children[:] = sorted(name for name in children if not name.startswith((".", "__pycache__")))
                paths = (Path(directory, name) for name in sorted(names) if not name.startswith("."))
                yield from filter(_is_plain_file, paths)

        return list(islice(walk(), MAX_FILES))

    @traced
    def count_lines(paths: list[Path]) -> dict[str, int]:
        counts = {path.relative_to(folder).as_posix(): _line_count(path) for path in paths}
        return {name: count for name, count in counts.items() if count is not None}

    def count_files() -> dict[str, int]:
        """Count the folder's files by extension."""
        return dict(Counter(path.suffix or "(none)" for path in visible_files()).most_common(8))

    def longest_files() -> dict[str, Any]:
        """Find the text files with the most lines."""
        files, counts = visible_files(), Counter[str]()
        with ThreadPoolExecutor(_BATCHES) as pool:
            for batch in pool.map(count_lines, [files[start::_BATCHES] for start in range(_BATCHES)]):
                counts.update(batch)
        return {"lines": dict(counts.most_common(3)), "read": len(counts), "seen": len(files)}

    def read_file(name: str) -> str:
        """Read the start of one of the folder's files."""
        if folder / name not in visible_files():  # also keeps a real model inside the folder
            raise FileNotFoundError(f"the folder has no file {name!r}")
        with open(folder / name, encoding="utf-8", errors="replace") as file:
            return file.read(400)

    return [count_files, longest_files, read_file]


def _is_plain_file(path: Path) -> bool:
    try:
        return stat.S_ISREG(path.lstat().st_mode)  # a link may leave the folder, and a pipe may never end
    except OSError:
        return False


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


def scripted_model() -> ScriptedModel:
    survey = [
        ToolRequest("count_files"),
        ToolRequest("longest_files"),
        ToolRequest("read_file", {"name": "no such file"}),
    ]
    return ScriptedModel(
        [lambda prompt: _reply(prompt, "", survey), lambda prompt: _reply(prompt, _answer(prompt), [])]
    )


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
