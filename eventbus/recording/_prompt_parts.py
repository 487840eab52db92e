"""How many of a call's input tokens each message took, from the sizes that even a masked recording has.

A provider counts only the whole. So what an earlier call measured keeps its tokens, and only the growth in the count
is split by bytes, among the messages that are new.
"""

from collections import defaultdict, deque
from typing import Any

from eventbus import LlmGenerationRequestEvent, TokenUsage

OTHER, OUTPUT, TOOLS = "other", "output", "tool definitions"
_BYTES_A_TOKEN = 4
# A message's role and delimiters take a few tokens besides its text.
_FRAME_BYTES = 16
_Entry = tuple[str, int, int]


class Piece:
    """A message or the tool definitions, for as long as a conversation's prompts carry it."""

    __slots__ = ("cost", "first_sent", "is_result", "media", "part", "reasoning", "sends", "size", "tokens")

    def __init__(self, part: str, size: int = 0, media: int = 0, tokens: int = 0) -> None:
        self.part, self.size, self.media = part, size, media
        self.is_result = part.startswith("tool:")
        #: 0 until a call with usage has carried it.
        self.tokens = tokens
        #: Those of a reply's tokens that are reasoning, which has no bytes and which a provider drops in time.
        self.reasoning = 0
        #: How often it was sent, what all that cost, and in which call it first was.
        self.sends = self.cost = 0
        self.first_sent = ""


class PromptParts:
    """One call's prompt. `previous` is that of the call which it continues, if that is known."""

    __slots__ = ("_hosted", "asks_for_cache", "messages", "number", "tools", "unheard", "unknown", "usage")

    def __init__(self, start: LlmGenerationRequestEvent, usage: TokenUsage, previous: "PromptParts | None") -> None:
        self.usage, self.asks_for_cache = usage, start.asks_for_cache
        self.number: int = previous.number + 1 if previous else 1
        #: Tokens that no message accounts for, such as those of a history that the files lack.
        self.unknown: int = previous.unknown if previous else 0
        #: How many leading messages are among those.
        self.unheard: int = min(start.kept_messages or 0, previous.unheard) if previous else start.kept_messages or 0
        tools = [(TOOLS, start.tools_size, 0)] if start.tools_size else []
        self.tools: list[Piece] = _matched(tools, previous.tools if previous else [])
        entries = [(part, size, media) for part, size, media in start.new_parts if size is not None]
        self.messages: list[Piece] = self._carried(start, entries, previous) if previous else _matched(entries, [])
        if usage.input_tokens is not None:
            lacks_history = len(entries) < len(start.new_parts) or bool(start.continues and not previous)
            reasoning = previous.usage.reasoning_tokens if previous else None
            self._measure(usage.input_tokens, reasoning or 0, lacks_history, start.differs_in == "model")
        # What appears in the middle of a conversation, as a hosted tool's results do, comes after its messages.
        self._hosted = max(self.unknown - previous.unknown, 0) if previous else 0

    @property
    def pieces(self) -> list[Piece]:
        """In the order in which a provider caches them."""
        before, after = ([Piece(OTHER, tokens=n)] if n else [] for n in (self.unknown - self._hosted, self._hosted))
        return self.tools + before + self.messages + after

    @property
    def tokens_of_last_turn(self) -> int:
        """Those of the last reply and what follows it, which no cache can have had."""
        tokens = self._hosted
        for piece in reversed(self.messages):
            tokens += piece.tokens
            if piece.part == "assistant":
                break
        return tokens

    def _carried(self, start: LlmGenerationRequestEvent, entries: list[_Entry], previous: "PromptParts") -> list[Piece]:
        old = previous.messages
        if start.kept_messages is not None:
            kept = max(start.kept_messages - self.unheard, 0)
            return old[:kept] + _matched(entries, old[kept:])
        # The provider keeps the history, with its own reply. New instructions take the place of the old.
        instructions = [entries.pop(0)] if entries and entries[0][0] == "system" else []
        replaced = len(instructions) if old and old[0].part == "system" else 0
        said = (previous.usage.output_tokens or 0) - (previous.usage.reasoning_tokens or 0)
        reply = Piece("assistant", tokens=max(said, 0))
        return [*_matched(instructions, old[:replaced]), *old[replaced:], reply, *_matched(entries, [])]

    def _measure(self, count: int, reasoning: int, lacks_history: bool, is_new_model: bool) -> None:
        pieces = self.tools + self.messages
        new = [piece for piece in pieces if not piece.tokens]
        sizes = [piece.size + _FRAME_BYTES for piece in new]
        expected = sum(sizes) // _BYTES_A_TOKEN
        growth = count - self.unknown - sum([piece.tokens for piece in pieces])
        if growth < expected // 3:
            growth += self._drop_unseen(expected - growth)
        is_recounted = is_new_model and not (lacks_history or self.unknown or expected // 2 <= growth <= 2 * expected)
        if growth < 0 or is_recounted:
            # The earlier counts no longer hold, as when another model has other tokens, but their shares do.
            _add_shares(expected, new, sizes)
            self.unknown, weights = 0 if pieces else count, [piece.tokens for piece in pieces]
            _add_shares(count - sum(weights), pieces, weights)
            return
        replies = (piece for piece in reversed(pieces) if piece.part == "assistant")
        if 0 < reasoning <= min(growth, 2 * (growth - expected)) and (reply := next(replies, None)):
            reply.reasoning, reply.tokens, growth = reasoning, reply.tokens + reasoning, growth - reasoning
        media = [piece for piece in new if piece.media and not lacks_history]
        # Text has fewer tokens than bytes, so a larger growth is not all text.
        text = min(growth, expected) if media or lacks_history or growth > sum(sizes) else growth
        _add_shares(text, new, sizes)
        _add_shares(growth - text, media, [piece.media for piece in media])
        self.unknown += 0 if media else growth - text

    def _drop_unseen(self, shortfall: int) -> int:
        """A count that falls short has lost what had no bytes: a hosted tool's results, or earlier reasoning."""
        dropped = min(self.unknown, shortfall)
        self.unknown -= dropped
        if sum(piece.reasoning for piece in self.messages) <= 2 * (shortfall - dropped):
            for piece in self.messages:
                gone, piece.reasoning = min(piece.reasoning, piece.tokens), 0
                piece.tokens, dropped = piece.tokens - gone, dropped + gone
        return dropped


def has_parts(start: Any) -> bool:
    """False of an older recording's start, or a damaged one."""
    return isinstance(start.new_parts, list | tuple) and all(map(_is_entry, start.new_parts))


def _is_entry(entry: object) -> bool:
    match entry:
        case [str(), int() | None as size, int() as media]:
            return 0 <= (size or 0) < 2**63 and 0 <= media < 2**63
    return False


def _matched(entries: list[_Entry], dropped: list[Piece]) -> list[Piece]:
    """After a change early in a prompt, a message of the same part and size is the one that was measured before."""
    if not dropped:
        return [Piece(*entry) for entry in entries]
    alike: defaultdict[_Entry, deque[Piece]] = defaultdict(deque)
    for piece in dropped:
        alike[piece.part, piece.size, piece.media].append(piece)
    pieces = [alike[entry].popleft() if alike[entry] else Piece(*entry) for entry in entries]
    if pieces and not pieces[0].tokens and pieces[0].part == dropped[0].part in ("system", TOOLS):
        # An edit leaves as many tokens to the byte as there were.
        pieces[0].tokens = dropped[0].tokens * pieces[0].size // max(dropped[0].size, 1)
    return pieces


def _add_shares(tokens: int, pieces: list[Piece], weights: list[int]) -> None:
    """In whole tokens that add up."""
    whole, before = sum(weights), 0
    for piece, weight in zip(pieces, weights, strict=True):
        piece.tokens += tokens * (before + weight) // whole - tokens * before // whole
        before += weight
