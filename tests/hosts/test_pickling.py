import copy
import pickle

import pytest

import eventbus as bus
from eventbus.listeners import Price, RunStats
from tests.support import run_program


def test_traced_functions_of_every_kind_are_sent_by_value():
    pytest.importorskip("cloudpickle")
    pytest.importorskip("joblib")
    program = """
        import asyncio, contextlib, cloudpickle, joblib, eventbus as bus
        from eventbus.listeners import RunStats

        @bus.traced(kind="tool", tags=["t"], metadata={"a": 1})
        def plain(): return 1
        @bus.traced(kind="llm")
        async def coroutine(): return 1
        @bus.traced(kind="retrieval")
        def generator(): yield 1
        @bus.traced
        async def async_generator(): yield 1
        @bus.traced
        @contextlib.contextmanager
        def manager(): yield 1

        def job():
            async def read(): return [item async for item in async_generator()][0] + await coroutine()
            with bus.register_event_listeners([stats := RunStats(prices=False)]), manager() as one:
                return one + plain() + sum(generator()) + asyncio.run(read()), stats

        for total, stats in joblib.Parallel(n_jobs=2)(joblib.delayed(job)() for _ in range(2)):
            print(total, stats.tool_calls.total, stats.llm_calls.total)
        with bus.signal_for(bus.Event).connected_to(lambda event: print(type(event).__name__)):
            cloudpickle.loads(cloudpickle.dumps(plain))()
    """
    assert run_program(program).split() == [*"511511", "ToolExecutionStartEvent", "ToolExecutionResultEvent"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda stats: pickle.loads(pickle.dumps(stats))])
def test_a_copy_of_run_stats_goes_on_counting_by_itself(duplicate):
    def call():
        with bus.llm_span("m", "hi") as block:
            block.set_result(bus.LlmCompletion("", bus.TokenUsage(10**6, 0)))

    with bus.register_event_listeners([stats := RunStats(prices={"m": Price(1, 1)})]), bus.agent_span("open"):
        call()
        other = duplicate(stats)
        assert other.to_dict() == stats.to_dict()
    with bus.register_event_listeners([other], raise_errors=True):
        call()
    assert (stats.cost, other.cost, other.by_model["m"].cost) == (1, 2, 2)


def test_an_event_that_the_first_release_pickled_opens():
    stored = (
        b"ccopy_reg\n_reconstructor\np0\n(ceventbus.events._notices\nTextEvent\np1\nc__builtin__"
        b"\nobject\np2\nNtp3\nRp4\n(dp5\nVevent_id\np6\nVe\np7\nsVtimestamp\np8\nI1\nsVspan\np9\ng0\n(ceve"
        b"ntbus._core.span\nSpan\np10\ng2\nNtp11\nRp12\n(dp13\nVname\np14\nVs\np15\nsVtrace_id\np16\nVt"
        b"\np17\nsVspan_id\np18\nVi\np19\nsVparent_span_id\np20\nNsVtags\np21\n(tsVmetadata\np22\nceve"
        b"ntbus._core.span\nMetadata\np23\n((dp24\nVa\np25\nI1\nstp26\nRp27\nsVconversation_id\np28\n"
        b"NsVagent_path\np29\n(tsVsampled\np30\nI01\nsVhas_remote_parent\np31\nI00\nsbsVtext\np32\nV"
        b"hi\np33\nsb."
    )
    span = bus.Span("s", "t", "i", metadata={"a": 1})
    assert pickle.loads(stored) == bus.TextEvent(text="hi", event_id="e", timestamp=1, span=span)
