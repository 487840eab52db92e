"""`outside_blocks=`: a paid call that no block hears is logged, or refused."""

import os
import sys
import sysconfig
import traceback
from pathlib import Path

from eventbus import RunStopped, get_event_listeners
from eventbus._support.log import Once, warn
from eventbus._wire.switches import refusing_outside, warning_outside

_REMEDY = "In a thread, use eventbus.ThreadPoolExecutor, bind() or propagate_to_threads()."
_NOT_THE_APPLICATION = (sysconfig.get_path("stdlib"), f"{Path(__file__).parent.parent}{os.sep}", "<")
_is_first = Once()


def check_inside_a_block() -> None:
    if not (refusing_outside.is_on or warning_outside.is_on) or get_event_listeners():
        return
    place = _place_in_the_code()
    if refusing_outside.is_on:
        raise RunStopped(f"no block hears the model call at {place}, and outside_blocks is 'refuse'. {_REMEDY}")
    if _is_first(place):
        warn("No block hears the model call at %s, so no total or limit has it. %s", place, _REMEDY)


def _place_in_the_code() -> str:
    """The innermost frame that is no library's. A pool may run a library's function directly, and then has none."""
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    callers = [place for place in places if not place[0].startswith(_NOT_THE_APPLICATION) or "-packages" in place[0]]
    own = [place for place in callers if "-packages" not in place[0]]
    return "{}:{}".format(*(own[0] if own else (callers or places)[-1]))
