"""Runs a program as a child that passes for this process: it gets our signals, and we end as it did."""

import atexit
import os
import resource
import signal
import sys
from typing import NoReturn

_NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "WINCH")
_PASSED_ON = {signal.Signals[f"SIG{name}"] for name in _NAMES}
# We write this script a line once the program has ended. If its pipe closes before that, we have been killed.
_CLEANER = 'read line || kill -9 "$1" 2>/dev/null; read line; rm -rf "$2"'


class _Witness:
    """A process in our group, which any signal ends. So it tells whether a signal went to the program too.

    Ctrl-C does, and many programs take a second one as the order to quit without cleaning up.
    """

    def __init__(self) -> None:
        (their_input, self._input), (self._output, their_output) = os.pipe(), os.pipe()
        command = ["sh", "-c", f"trap exit {' '.join(_NAMES)}; while read line; do echo; done"]
        pipes = [(os.POSIX_SPAWN_DUP2, their_input, 0), (os.POSIX_SPAWN_DUP2, their_output, 1)]
        self._pid = os.posix_spawn("/bin/sh", command, {}, file_actions=pipes, setsigmask=(), setsigdef=_PASSED_ON)
        os.close(their_input)
        os.close(their_output)

    def was_spared(self) -> bool:
        try:
            return bool(os.write(self._input, b"\n") and os.read(self._output, 1))
        except OSError:
            return False

    def end(self) -> None:
        os.close(self._input)
        os.waitpid(self._pid, 0)
        os.close(self._output)


def supervise(command: list[str], environment: dict[str, str], folder: str) -> int:
    """Return the program's exit status, or minus the signal that ended it. `folder` goes when this process does."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)  # some systems discard a signal that has no handler
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    witness, program = _Witness(), os.posix_spawnp(command[0], command, environment, setsigmask=mask)
    with open(os.devnull, "r+b") as nothing:
        for descriptor in (0, 1):  # or a pipe's other end would not notice that the program has closed it
            os.dup2(nothing.fileno(), descriptor)
    its_input, to_cleaner = os.pipe()
    cleaning, pipe = ["sh", "-c", _CLEANER, "sh", str(program), folder], [(os.POSIX_SPAWN_DUP2, its_input, 0)]
    os.posix_spawn("/bin/sh", cleaning, os.environ, file_actions=pipe, setpgroup=0)
    while not (ended := os.waitpid(program, os.WNOHANG))[0]:
        if (number := signal.sigwait(awaited)) == signal.SIGCHLD:
            continue
        if witness.was_spared():
            os.kill(program, number)
        else:
            witness.end()
            witness = _Witness()
    witness.end()
    os.write(to_cleaner, b"\n")
    return os.waitstatus_to_exitcode(ended[1])


def end_as(status: int) -> NoReturn:
    """A shell must see the same death, since it stops a script only if Ctrl-C has killed the command."""
    atexit._run_exitfuncs()
    sys.stderr.flush()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program's core file is the one that matters
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
    os._exit(status if status >= 0 else 128 - status)  # the first process of a container cannot kill itself
