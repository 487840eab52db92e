"""Two runs' tool calls side by side, whichever agents, steps and model calls are around them."""

from collections.abc import Callable, Hashable, Iterator
from functools import cache

from eventbus import ToolExecutionResultEvent, ToolExecutionStartEvent, is_masked
from eventbus.recording._report.comparing import Pair, blocks, input_of, waves_of
from eventbus.recording._report.pairing import match_by
from eventbus.recording._report.summary import ending_of, kind_and_name
from eventbus.recording._report.tree import Node, Run

ARGUMENTS = "tool_request.inputs"


def has_masked_arguments(run: Run) -> bool:
    starts = (node.start for node in run.nodes)
    return any(isinstance(start, ToolExecutionStartEvent) and is_masked(start.tool_request.args) for start in starts)


def align_tools(old: Run, new: Run) -> Iterator[Pair]:
    """In the new run's order, with a dropped call after the one that it followed."""
    (olds, old_parallel), (news, new_parallel) = _tools_of(old), _tools_of(new)
    knows_arguments = not (has_masked_arguments(old) or has_masked_arguments(new))

    @cache
    def facts(node: Node) -> tuple[str, str, str]:
        return kind_and_name(node)[1], input_of(node, ARGUMENTS) if knows_arguments else "", ending_of(node)

    partners: dict[Node, Node] = {}
    for is_equal, ours, theirs in blocks(list(map(facts, olds)), list(map(facts, news))):
        if is_equal:
            partners.update(zip(news[theirs], olds[ours], strict=True))

    def match_the_rest(key: Callable[[Node], Hashable]) -> dict[Node, Node]:
        taken = set(partners.values())
        found = match_by((one for one in olds if one not in taken), (one for one in news if one not in partners), key)
        partners.update(found)
        return found

    out_of_order = match_the_rest(facts)
    match_the_rest(lambda node: facts(node)[:2])
    match_the_rest(lambda node: facts(node)[0])
    dropped = _dropped_after(olds, set(partners.values()))
    yield from dropped[None]
    for node in news:
        partner = partners.get(node)
        is_moved = node in out_of_order and node not in new_parallel and partner not in old_parallel
        yield Pair(partner, node, 0, is_moved)
        yield from dropped[partner] if partner else ()


def _dropped_after(olds: list[Node], kept: set[Node]) -> dict[Node | None, list[Pair]]:
    dropped: dict[Node | None, list[Pair]] = {None: []}
    following = dropped[None]
    for node in olds:
        if node in kept:
            dropped[node] = following = []
        else:
            following.append(Pair(node, None, 0))
    return dropped


def _is_tool(node: Node) -> bool:
    return isinstance(node.subject, ToolExecutionStartEvent | ToolExecutionResultEvent)


def _tools_of(run: Run) -> tuple[list[Node], set[Node]]:
    """The tool calls, and the nodes whose place among them is a matter of chance, as they were in parallel work."""
    with_tools: set[Node] = set()
    for node in reversed(run.nodes):
        if _is_tool(node) or not with_tools.isdisjoint(node.children):
            with_tools.add(node)

    def side_by_side(nodes: list[Node]) -> list[Node]:
        waves = waves_of([node for node in nodes if node in with_tools])
        return [node for wave in waves if len(wave) > 1 for node in wave]

    parallel = set(side_by_side(run.roots))
    for node in run.nodes:
        parallel.update(node.children if node in parallel else side_by_side(node.children))
    return list(filter(_is_tool, run.nodes)), parallel
