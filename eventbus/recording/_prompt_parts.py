"""How many of a call's input tokens each message took, from the sizes that even a masked recording has.

A provider counts only the whole. So what an earlier call measured keeps its tokens, and only the growth in the count
is split by bytes, among the messages that are new.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

from eventbus import LlmGenerationRequestEvent, TokenUsage

OTHER, OUTPUT, TOOLS = "other", "output", "tool definitions"
_BYTES_A_TOKEN = 4
# A message's role and delimiters take a few tokens besides its text.
_FRAME_BYTES = 16
# How many of a conversation's largest results are followed, to find the dearest.
_FOLLOWED_RESULTS = 5
_Entry = tuple[str, int, int]


@dataclass(slots=True, eq=False)
class Piece:
    """A message or the tool definitions, for as long as a conversation's prompts carry it."""

    part: str
    size: int = 0
    media: int = 0
    #: 0 until a call with usage has carried it.
    tokens: int = 0
    #: Those of a reply's tokens that are reasoning, which has no bytes and which a provider drops in time.
    reasoning: int = 0
    #: How many tokens of other pieces come before it, once it is measured.
    at: int = -1
    #: Of a result that is followed: how often it was sent, what all that cost, and in which call it first was.
    sends: int = 0
    cost: int = 0
    first_sent: str = ""


class PromptParts:
    """One call's prompt. `previous` is that of the call which it continues, if that is known."""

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
        #: The tokens by part, and the results that are followed.
        self.tokens: dict[str, int] = {}
        self.results: list[Piece] = previous.results if previous else []
        #: Holds the `tokens` of the conversation's latest call. Any other's may be stale, as calls share their pieces.
        self._latest: list[dict[str, int]] = previous._latest if previous else [{}]
        if usage.input_tokens is not None:
            lacks_history = len(entries) < len(start.new_parts) or bool(start.continues and not previous)
            if previous and self._extends(previous):
                self.tokens, pieces = dict(previous.tokens), self.messages[len(previous.messages) :]
            else:
                pieces = self.tools + self.messages
            reasoning = previous.usage.reasoning_tokens if previous else None
            self._add_up(self._measure(pieces, reasoning or 0, lacks_history, start.differs_in == "model"))
        #: Unknown tokens come first, but for those that appear in mid-conversation, as a hosted tool's results do.
        self.leading: int = min(self.unknown, previous.unknown) if previous else self.unknown

    def up_to(self, count: int) -> dict[str, int]:
        """The first so many tokens by part, in the order in which a provider caches them."""
        tokens = self.tokens | {OTHER: self.tokens.get(OTHER, 0) + self.unknown}
        if (excess := (self.usage.input_tokens or 0) - count) > 0:
            first, last = Piece(OTHER, tokens=self.leading), Piece(OTHER, tokens=self.unknown - self.leading)
            for piece in chain([last], reversed(self.messages), self.tools, [first]):
                tokens[piece.part] -= min(piece.tokens, excess)
                if (excess := excess - piece.tokens) <= 0:
                    break
        return tokens

    @property
    def tokens_before_last_turn(self) -> int:
        """The last reply and what follows it are new, so no cache can have had them."""
        return next((self.leading + piece.at for piece in reversed(self.messages) if piece.part == "assistant"), 0)

    def _extends(self, previous: "PromptParts") -> bool:
        is_extension = self.tools == previous.tools and self.messages[: len(previous.messages)] == previous.messages
        return is_extension and previous.tokens is self._latest[0]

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

    def _measure(self, pieces: list[Piece], reasoning: int, lacks_history: bool, is_new_model: bool) -> list[Piece]:
        """Takes and returns the pieces that `tokens` lacks, which is all of them if earlier ones have changed."""
        count, new = self.usage.input_tokens or 0, [piece for piece in pieces if not piece.tokens]
        sizes = [piece.size + _FRAME_BYTES for piece in new]
        expected = sum(sizes) // _BYTES_A_TOKEN
        growth = count - self.unknown - sum(self.tokens.values()) - sum([piece.tokens for piece in pieces])
        if growth < expected // 3 or is_new_model:
            self.tokens, pieces = {}, self.tools + self.messages
            growth += self._drop_unseen(expected - growth) if growth < expected // 3 else 0
        is_recounted = is_new_model and not (lacks_history or self.unknown or expected // 2 <= growth <= 2 * expected)
        if growth < 0 or is_recounted:
            # The earlier counts no longer hold, as when another model has other tokens, but their shares do.
            _add_shares(expected, new, sizes)
            self.unknown, weights = 0 if pieces else count, [piece.tokens for piece in pieces]
            _add_shares(count - sum(weights), pieces, weights)
            return pieces
        replies = (piece for piece in reversed(pieces) if piece.part == "assistant")
        if 0 < reasoning <= min(growth, 2 * (growth - expected)) and (reply := next(replies, None)):
            reply.reasoning, reply.tokens, growth = reasoning, reply.tokens + reasoning, growth - reasoning
        media = [piece for piece in new if piece.media and not lacks_history]
        # Text has fewer tokens than bytes, so a larger growth is not all text.
        text = min(growth, expected) if media or lacks_history or growth > sum(sizes) else growth
        _add_shares(text, new, sizes)
        _add_shares(growth - text, media, [piece.media for piece in media])
        self.unknown += 0 if media else growth - text
        return pieces

    def _add_up(self, pieces: list[Piece]) -> None:
        tokens, at = self.tokens, sum(self.tokens.values())
        results = self.results if tokens else [piece for piece in self.results if piece in pieces]
        results = results + [piece for piece in pieces if piece.at < 0 and piece.part.startswith("tool:")]
        self.results = sorted(results, key=attrgetter("tokens"), reverse=True)[:_FOLLOWED_RESULTS]
        for piece in pieces:
            piece.at, at = at, at + piece.tokens
            tokens[piece.part] = tokens.get(piece.part, 0) + piece.tokens
        self._latest[0] = tokens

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
    if len(dropped) == 1 and entries == [(dropped[0].part, dropped[0].size, dropped[0].media)]:
        return dropped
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
