"""Helpers for testing code that calls models and records events. Only the fixture and the marker need pytest."""

import importlib.util

from eventbus._wire.answers import PlaybackError
from eventbus.testing._capture import CapturedEvents, capture_events, fixed_clock_and_ids
from eventbus.testing._playback import playback
from eventbus.testing._scripts import HttpError, ScriptedModels, scripted_models

__all__ = [
    "CapturedEvents",
    "HttpError",
    "PlaybackError",
    "ScriptedModels",
    "capture_events",
    "fixed_clock_and_ids",
    "playback",
    "scripted_models",
]

if importlib.util.find_spec("pytest"):
    from eventbus.testing._pytest import (  # noqa: F401  (pytest finds a plugin's hooks by name)
        _eventbus_playback,
        pytest_addoption,
        pytest_configure,
        recorded_events,
    )

    __all__ += ["recorded_events"]
