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
    # pytest finds a plugin's hooks by name, so this module is the plugin where entry points are not loaded.
    from _eventbus_pytest import pytest_addoption, pytest_configure, pytest_runtest_setup, recorded_events  # noqa: F401

    __all__ += ["recorded_events"]
