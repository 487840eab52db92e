"""Why calls cost what they did: the tokens and dollars of each part of their prompts, and where the cache was lost."""

import re
from collections import Counter
from operator import mul
from typing import NamedTuple

from eventbus import Event, LlmGenerationRequestEvent, LlmGenerationResponseEvent, Prompt, TokenUsage, is_masked
from eventbus._spend.prices import Prices, has_recorded_cost, price_list, to_decimal, to_units
from eventbus._spend.stats import MAX_NAMES, RunStats, measure
from eventbus._support.bounded import Bounded
from eventbus._text import clip, counted, escape, format_cost
from eventbus.recording._prompt_parts import OTHER, OUTPUT, Piece, PromptParts, has_parts
from eventbus.recording._summary import is_spending

_CAUSES = {
    "model": "the model changed",
    "tools": "the tools changed",
    "system": "the system prompt changed",
    "history": "the history changed",
    "expired": "the cache had expired",
    "not asked": "the cache was not asked for",
}
_DIAGNOSES = {"messages_changed": "history", "input_changed": "history", "context_compacted": "history"}
# The fewest tokens that a model caches. Where its versions differ, the larger number keeps a loss from being made up.
_LEAST_CACHED = {r"haiku-4|opus-4[-.][5-9]\b|gemini.*pro|gemini-3": 4096, "haiku|gemini": 2048, "": 1024}
# A cache is filled in blocks, so a healthy call reads a little less than the prompt before it.
_CACHE_SLACK = 256
# How many messages of earlier prompts are remembered, and as how many a call itself counts.
_MAX_HELD, _HELD_A_CALL = 200_000, 30
# A rate that we work out is a multiple of this, so that costs have a readable number of digits.
_RATE_STEP = 10**15
_ByPart = dict[str, int]


class PartTotal(NamedTuple):
    part: str
    tokens: int
    #: As `to_units` gives it, and None if no call with this part had rates.
    cost: int | None


class Loss(NamedTuple):
    """The calls that lost the cache for one cause. The last three fields are of one of them, as an example."""

    cause: str
    calls: int
    tokens: int
    cost: int | None
    start: LlmGenerationRequestEvent
    place: str
    #: The prompt that it continues, if that has content.
    earlier: Prompt | None

    @property
    def reason(self) -> str:
        return _CAUSES.get(self.cause) or f"the provider says that {escape(clip(self.cause, 60))} changed"

    def describe(self) -> str:
        paid = f" ({_amount(self.cost, 0)})" if self.cost else ""
        return f"{self.reason}, so {counted(self.tokens, 'token')} missed the cache{paid}"


class CallParts(NamedTuple):
    """One call by part: its tokens, those of them that were read from the cache, and its cost if it has rates."""

    tokens: _ByPart
    cached: _ByPart
    cost: _ByPart
    loss: Loss | None


class _Bill(NamedTuple):
    """A call's input begins with the tokens that it read from the cache, and goes on with those that it wrote."""

    read: int
    written: int
    #: The rates for a token that is read, written, and neither.
    rates: tuple[int, int, int] = (0, 0, 0)
    output_cost: int | None = None

    def cost_between(self, start: int, end: int) -> int:
        if end <= self.read:
            return (end - start) * self.rates[0]
        read = max(self.read, start)
        written = min(max(self.read + self.written, start), end)
        return (read - start) * self.rates[0] + (written - read) * self.rates[1] + (end - written) * self.rates[2]


class Explanation:
    """Hears events in the order of their files. Its memory is bounded."""

    def __init__(self, prices: Prices) -> None:
        self.stats = RunStats(prices=prices)
        #: Calls whose input, and calls whose cost, went to `other` whole.
        self.calls_without_parts = self.calls_without_rates = 0
        self._prices = price_list(prices)
        self._tokens, self._costs = Counter[str](), Counter[str]()
        self._losses: dict[str, Loss] = {}
        self._dearest = Piece(OTHER)
        self._starts: Bounded[LlmGenerationRequestEvent] = Bounded()
        self._earlier: Bounded[PromptParts] = Bounded()
        self._held = 0
        self._contents: Bounded[Prompt] = Bounded(limit=100)

    def add(self, event: Event, *, counts: bool = True) -> CallParts | None:
        """Returns the parts of a call that ends. Without `counts`, a call serves only those that continue it."""
        if not is_spending(event):
            return None
        if counts:
            self.stats(event)
        if isinstance(event, LlmGenerationRequestEvent) and event.owns_span and event.span and has_parts(event):
            self._starts.add(event.span.span_id, event)
        if not isinstance(event, LlmGenerationResponseEvent):
            return None
        start = self._starts.pop(event.span.span_id, None) if event.owns_span and event.span else None
        usage = event.completion.token_usage
        if usage is None or usage.total_tokens is None or event.replayed or event.refused:
            usage = TokenUsage()
        previous = self._earlier.get(start.continues) if start else None
        prompt = self._remember(start, PromptParts(start, usage, previous)) if start else None
        if not (counts and usage.total_tokens):
            return None
        bill, loss = self._bill_of(event, usage), None
        self.calls_without_parts += prompt is None
        if start and prompt:
            self._charge_results(start, prompt, bill)
            if previous and (found := _find_loss(start, event, prompt, previous, bill)):
                earlier = self._contents.get(start.continues)
                loss = self._add_loss(Loss(found[0], 1, *found[1:], start, _place(start, prompt), earlier))
        return CallParts(*self._split(prompt, usage, bill), loss)

    def _remember(self, start: LlmGenerationRequestEvent, prompt: PromptParts) -> PromptParts:
        assert start.span
        if not is_masked(start.prompt.messages):
            self._contents.add(start.span.span_id, start.prompt)
        if self._earlier.setdefault(start.span.span_id, prompt) is prompt:
            self._held += len(prompt.messages) + _HELD_A_CALL
        while self._held > _MAX_HELD and len(self._earlier) > 1:
            self._held -= len(self._earlier.popitem(last=False)[1].messages) + _HELD_A_CALL
        return prompt

    def _bill_of(self, end: LlmGenerationResponseEvent, usage: TokenUsage) -> _Bill:
        cache = usage.cached_tokens or 0, usage.cache_write_tokens or 0
        cost, listed = measure(end, "llm", self._prices).get("cost"), self._prices.rates_at(end)
        if cost is None or listed is None:
            self.calls_without_rates += cost is not None
            return _Bill(*cache)
        plain, read, written, output, reasoning = (rate or 0 for rate in listed)
        sent, thought = usage.input_tokens or 0, usage.reasoning_tokens or 0
        output_cost = ((usage.output_tokens or 0) - thought) * output + thought * reasoning
        bill = _Bill(*cache, (read, written, plain), output_cost)
        whole = bill.cost_between(0, sent) + output_cost
        if not whole or cost == whole:
            return bill
        # What a call costs beyond its tokens' rates is a fee, and left for `other`, unless it had rates of its own.
        has_own_rates = usage.details or has_recorded_cost(end) or end.completion.reported_cost is not None
        has_fees = any(count for name, count in usage.details.items() if not name.endswith("_tokens"))
        if cost > whole and (has_fees or not has_own_rates):
            return bill
        if cost > whole and bill.written and usage.details.get("cache_write_1h_tokens"):
            written += (cost - whole) // bill.written // _RATE_STEP * _RATE_STEP
        else:
            read, written, plain = (rate * cost // whole // _RATE_STEP * _RATE_STEP for rate in bill.rates)
        bill = bill._replace(rates=(read, written, plain))
        return bill._replace(output_cost=cost - bill.cost_between(0, sent))

    def _split(self, prompt: PromptParts | None, usage: TokenUsage, bill: _Bill) -> tuple[_ByPart, _ByPart, _ByPart]:
        sent = usage.input_tokens or 0
        up_to = prompt.up_to if prompt else lambda count: {OTHER: min(count, sent)}
        tokens, read = up_to(sent), up_to(bill.read) if bill.read else {}
        stored = up_to(bill.read + bill.written) if bill.written else read
        tokens[OUTPUT], costs = usage.output_tokens or 0, {}
        for part, count in tokens.items():
            if count and (part in self._tokens or len(self._tokens) < MAX_NAMES):
                self._tokens[part] += count
                if bill.output_cost is not None:
                    was_read, was_stored = read.get(part, 0), stored.get(part, 0)
                    cost = sum(map(mul, (was_read, was_stored - was_read, count - was_stored), bill.rates))
                    costs[part] = bill.output_cost if part == OUTPUT else cost
                    self._costs[part] += costs[part]
        return tokens, read, costs

    def _charge_results(self, start: LlmGenerationRequestEvent, prompt: PromptParts, bill: _Bill) -> None:
        for result in prompt.results:
            at, dearest = prompt.leading + result.at, self._dearest
            result.cost += bill.cost_between(at, at + result.tokens)
            result.sends, result.first_sent = result.sends + 1, result.first_sent or _place(start, prompt)
            if (result.cost, result.sends * result.tokens) > (dearest.cost, dearest.sends * dearest.tokens):
                self._dearest = result

    def _add_loss(self, loss: Loss) -> Loss:
        if known := self._losses.get(loss.cause):
            cost = known.cost if loss.cost is None else (known.cost or 0) + loss.cost
            example = known if known.earlier or not loss.earlier else loss
            self._losses[loss.cause] = example._replace(
                calls=known.calls + 1, tokens=known.tokens + loss.tokens, cost=cost
            )
        elif len(self._losses) < MAX_NAMES:
            self._losses[loss.cause] = loss
        return loss

    @property
    def parts(self) -> list[PartTotal]:
        """The dearest first. `other` has whatever of the totals no part has, so the rows add up to them."""
        names = [part for part in self._tokens if part != OTHER]
        rows = [PartTotal(part, self._tokens[part], self._costs.get(part)) for part in names]
        usage, total = self.stats.usage, self.stats.cost
        tokens = (usage.input_tokens or 0) + (usage.output_tokens or 0) - sum(row.tokens for row in rows)
        cost = None if total is None else to_units(total) - sum(row.cost or 0 for row in rows)
        rows += [PartTotal(OTHER, tokens, cost or self._costs.get(OTHER))] if tokens or cost else []
        return sorted(rows, key=lambda row: (-(row.cost or 0), -row.tokens, row.part))

    @property
    def losses(self) -> list[Loss]:
        return sorted(self._losses.values(), key=lambda loss: (-(loss.cost or 0), -loss.tokens))

    def sentences(self) -> list[str]:
        """The largest part, the dearest single result and the largest loss, of those that there are."""
        said, parts = [], self.parts
        if top := next((row for row in parts if row.part != OTHER), None):
            whole = sum(row.cost or 0 for row in parts) if top.cost else sum(row.tokens for row in parts)
            amount = _amount(top.cost, 0) if top.cost else f"{top.tokens:,}"
            said.append(
                f"The largest {'known ' * (parts[0].part == OTHER)}part is {escape(clip(top.part, 60))}: "
                f"{amount} of {_amount(top.cost and whole, whole)}, or {(top.cost or top.tokens) / whole:.0%}."
            )
        if (result := self._dearest).tokens:
            size = f"{result.size / 1000:,.0f} kB" if result.size >= 1000 else counted(result.size, "byte")
            size += f" and {counted(result.media, 'attachment')}" * (result.media > 0)
            place = result.first_sent
            times = f"{result.sends:,} times from {place} on" if result.sends > 1 else f"once, in {place}"
            said.append(
                f"The dearest single result is {size} from {escape(clip(result.part.removeprefix('tool:'), 60))}, "
                f"sent {times}, for {_amount(result.cost, result.tokens * result.sends)}."
            )
        for loss in self.losses[:1]:
            where = loss.place if loss.calls == 1 else f"{loss.calls:,} calls, such as {loss.place}"
            said.append(f"The largest cache loss is {_amount(loss.cost, loss.tokens)}: {loss.reason} in {where}.")
        return said


def _place(start: LlmGenerationRequestEvent, prompt: PromptParts) -> str:
    return f"call {prompt.number:,} of run {escape(start.span and start.span.trace_id[:8])}"


def _amount(cost: int | None, tokens: int) -> str:
    return format_cost(to_decimal(cost)) if cost else counted(tokens, "token")


def _find_loss(
    start: LlmGenerationRequestEvent,
    end: LlmGenerationResponseEvent,
    prompt: PromptParts,
    previous: PromptParts,
    bill: _Bill,
) -> tuple[str, int, int | None] | None:
    """The cause, the tokens and the cost, if this call read less from the cache than the one before it had sent."""
    before, now = previous.usage, prompt.usage
    sent = min(before.input_tokens or 0, now.input_tokens or 0)
    if sent - bill.read < _CACHE_SLACK:
        return None
    readable = min(sent, prompt.tokens_before_last_turn)
    model = f"{start.llm.model_id} {end.completion.model_id}"
    least = next(tokens for pattern, tokens in _LEAST_CACHED.items() if re.search(pattern, model))
    stored = (before.cached_tokens or 0) + (before.cache_write_tokens or 0)
    must_ask = "claude" in model or start.llm.provider in ("anthropic", "aws.bedrock")
    if cause := _diagnosis(end.completion.cache_miss_reason, start.differs_in):
        least = 0
    elif not (stored or bill.read or bill.rates[0] < bill.rates[2] or "claude" in model):
        return None  # nothing says that this model has a cache
    elif must_ask and not (stored and (start.asks_for_cache or bill.read or bill.written)):
        # If the cache was asked for and took nothing, the prompt was too short for it.
        cause = None if previous.asks_for_cache and start.asks_for_cache else "not asked"
    elif must_ask and stored - bill.read < _CACHE_SLACK:
        cause = "not asked" if readable - bill.read >= least else None  # for what follows the last marker
    elif must_ask:
        cause, readable, least = start.differs_in or "expired", min(readable, stored), 0
    elif now.cached_tokens is not None or stored:
        cause = start.differs_in or ("expired" if readable - bill.read >= least else None)
    if not cause or readable < least or (tokens := readable - bill.read) < _CACHE_SLACK:
        return None
    saving = max(bill.cost_between(bill.read, readable) - tokens * bill.rates[0], 0)
    return cause, tokens, None if bill.output_cost is None else saving


def _diagnosis(word: str | None, differs_in: str | None) -> str | None:
    """A provider also has words for not knowing."""
    if not (word and word.endswith(("_changed", "_compacted"))):
        return None
    if word == "input_changed" and differs_in == "system":  # OpenAI has one word for all messages
        return differs_in
    return _DIAGNOSES.get(word, word.removesuffix("_changed"))
