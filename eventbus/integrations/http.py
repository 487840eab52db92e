"""Records the model calls of any client that sends them through httpx, httpx2, requests, aiohttp, botocore or DSPy."""

from eventbus._wire import switches
from eventbus.adapters import Adapter

__all__ = ["instrument", "uninstrument"]

_adapter = Adapter("http", lambda patches: patches._undos.append(switches.turn_on(switches.observing)))
instrument, uninstrument = _adapter.instrument, _adapter.uninstrument
