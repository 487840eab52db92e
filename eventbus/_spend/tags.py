"""Whose spend a span's is, where a tag such as `tenant:acme` says so."""

from collections.abc import Iterable


def value_under(prefix: str, own_tags: Iterable[str], run_tags: Iterable[str]) -> str | None:
    """The span's innermost value, so that a job for several tenants is split among them, or else the run's only one."""
    values = _after(prefix, own_tags)[-1:] or _after(prefix, run_tags)
    return values[0] if len(values) == 1 else None


def _after(prefix: str, tags: Iterable[str]) -> list[str]:
    return [tag.removeprefix(prefix) for tag in tags if tag.startswith(prefix)]
