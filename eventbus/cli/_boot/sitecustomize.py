"""Python imports this as it starts, because `eventbus run` has put this folder on PYTHONPATH.

The interpreter may be any version of Python, with or without eventbus.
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
        if "EVENTBUS_RUN" in os.environ:
            __import__("eventbus.cli._launched", fromlist=["start"]).start()
    except Exception as error:
        _run = __import__("json").loads(os.environ["EVENTBUS_RUN"])[-1]
        _reason = sys.executable + " cannot load this version of eventbus"
        if _run["supervisor"] == os.getppid():  # the program itself must not spend unguarded, but a child must start
            sys.stderr.write("eventbus: error: " + _reason + "; install it there (" + repr(error) + ")\n")
            sys.stderr.flush()
            os._exit(1)
        if os.access(_run["folder"], os.W_OK):
            with open(os.path.join(_run["folder"], "unheard"), "a") as _unheard:
                _unheard.write(_reason + "\n")
