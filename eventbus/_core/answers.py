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

    def give(self) -> Any:
        """Return what the tool's caller gets, or raise it. A denial raises itself."""
        raise self


class ToolDenied(ToolAnswer):
    """A `ToolPolicy` kept a tool from running. A framework tells its model `reason`, unless `stops_run` is set."""

    _stopped_by = "tool_policy"

    def __init__(self, tool: str, reason: str, stops_run: bool = False) -> None:
        super().__init__(tool, reason, stops_run)  # every field is an argument, which is what pickle keeps
        self.tool = tool
        self.reason = reason
        self.stops_run = self._ends_the_run = stops_run

    def __str__(self) -> str:
        return f"the tool {self.tool!r} was denied: {self.reason}"
