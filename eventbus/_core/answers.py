"""The seam by which a listener answers for a tool, so that the tool does not run."""

from typing import Any

from eventbus._core.errors import RunStopped


class ToolAnswer(RunStopped):
    """Raised by a listener at a tool's start. A producer that can answer in the tool's place catches it.

    To any other producer it is a refusal, so the tool never runs.
    """

    _ends_the_run = False
    #: Whether the tool counts as having run. Its span then ends with `_result` and `_error`, and is not refused.
    _stands_in = False
    _result: Any = None
    _error: BaseException | None = None

    @property
    def stands_in(self) -> bool:
        """Whether `give()` returns or raises what the tool itself would have. If not, this is a denial."""
        return self._stands_in

    @property
    def stops_run(self) -> bool:
        """Whether the run must end here, with no word to its model."""
        return self._ends_the_run

    def give(self) -> Any:
        """Return what the tool's caller gets, or raise it. A denial raises itself."""
        if not self._stands_in:
            raise self
        if self._error is not None:
            raise self._error
        return self._result


class ToolDenied(ToolAnswer):
    """A `ToolPolicy` kept a tool from running. A framework tells its model `reason`, unless `stops_run` is set."""

    _stopped_by = "tool_policy"
    _NOT_ALLOWED = "a policy does not allow it"

    def __init__(self, tool: str, reason: str, stops_run: bool = False) -> None:
        super().__init__(tool, reason, stops_run)  # every field is an argument, which is what pickle keeps
        self.tool = tool
        self.reason = reason
        self._ends_the_run = stops_run

    def __str__(self) -> str:
        return f"the tool {self.tool!r} was denied: {self.reason}"
