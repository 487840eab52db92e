"""Python imports this as it starts, because `eventbus run` has put this folder on PYTHONPATH.

A child may be any version of Python, with or without eventbus, and must start all the same.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]

# The installation may have a module of this name too, which this one has hidden.
_ours = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _ours)
    try:
        __import__("eventbus.cli._launch.start", fromlist=["start"]).start()
    except Exception as error:
        if "EVENTBUS_RUN_SETTINGS" in os.environ:  # this is the program itself, which must not spend unguarded
            sys.stderr.write("eventbus: error: cannot observe the program: " + repr(error) + "\n")
            sys.stderr.flush()
            os._exit(1)
        _path = os.environ.get("EVENTBUS_RUN_UNHEARD", "")
        if os.access(_path, os.W_OK):
            with open(_path, "a") as _unheard:
                _unheard.write(sys.executable + " cannot load this version of eventbus\n")
