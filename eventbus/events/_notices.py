"""Free-form events."""

from typing import Any

from eventbus._core.event import Event
from eventbus._records.annotations import Copied, Public
from eventbus._records.bundled import bundled


@bundled
class TextEvent(Event):
    """Some text for whoever is watching."""

    text: str


@bundled
class CustomEvent(Event):
    """Any data. `name` says which kind it is."""

    data: Copied


@bundled
class ProgressEvent(Event):
    """How long work is getting on. The title is public and the message is not."""

    title: Public[str]
    message: str = ""


@bundled
class RunFinishedEvent(Event):
    """The last event of a stream whose run succeeded."""

    output: Any
