"""The refusals of `LoopGuard` and `SecretGuard`. Their fields hold no content, so they travel to a worker whole."""

from eventbus._core.errors import RunStopped


class LoopDetected(RunStopped):
    """A cycle of `length` calls came round `repeats` times, and `tool` would have begun it again."""

    _stopped_by = "loop_guard"

    def __init__(self, tool: str, repeats: int, length: int) -> None:
        super().__init__(tool, repeats, length)
        self.tool, self.repeats, self.length = tool, repeats, length

    def __str__(self) -> str:
        what = "this call has" if self.length == 1 else f"a cycle of {self.length} calls has"
        return f"the tool {self.tool!r} was refused: {what} had the same arguments and results {self.repeats} times"


class SecretFound(RunStopped):
    """A model call's input holds a secret of this `kind` in this `place`. The kind "masked" means it was unseen."""

    _stopped_by = "secret_guard"

    def __init__(self, kind: str, place: str) -> None:
        super().__init__(kind, place)
        self.kind, self.place = kind, place

    def __str__(self) -> str:
        if self.kind == "masked":
            return (
                f"the model call was not sent: {self.place} came masked, so SecretGuard cannot check it; "
                "give the transport masking=REDACTED, or register the guard in the worker instead"
            )
        return f"the model call was not sent: {self.place} holds a secret of the kind {self.kind}"
