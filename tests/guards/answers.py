import eventbus as bus
from eventbus.adapters import ToolAnswer


class Recorded(ToolAnswer):
    stands_in = True


def standing_in(result=None, error=None):
    def answer(event):
        recorded = Recorded()
        recorded._result, recorded._error = result, error
        raise recorded

    return bus.GenericEventListener(bus.ToolExecutionStartEvent, answer)
