"""Holds the public signatures and flags. `python -m tests.test_public_api` prints the current ones."""

import argparse
import importlib
import inspect
import pkgutil
from pathlib import Path
from unittest import mock

import pytest

import eventbus
from eventbus.cli import main
from tests.offline import go_offline

# Public as types and for their methods; their constructors are not.
ONLY_RETURNED = (
    "SpanBlock",
    "EventStream",
    "EventIterator",
    "CapturedEvents",
    "Totals",
    ".Model",
    "RecordedRun",
    "RecordedSpan",
)
SPECIAL_METHODS = {"__add__", "__aenter__", "__aiter__", "__await__", "__call__", "__enter__", "__iter__", "__len__"}


def signature(function):
    """Names, kinds and defaults. Annotations are left out, as each Python version prints them differently."""

    def plain(parameter):
        default = parameter.default
        is_simple = default is parameter.empty or isinstance(
            default, str | int | float | tuple | None | eventbus.MaskingPolicy
        )
        return parameter.replace(annotation=parameter.empty, default=default if is_simple else ...)

    parameters = [plain(each) for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def is_ours(cls):
    return cls.__module__.startswith("eventbus")


def describe_class(name, cls):
    bases = [
        base for base in cls.__mro__[1:] if (is_ours(base) and base.__name__ in eventbus.__all__) or base is Exception
    ]
    has_constructor = not name.endswith(ONLY_RETURNED) and any(
        "__init__" in vars(base) for base in cls.__mro__ if is_ours(base)
    )
    yield f"class {name}{signature(cls.__init__ if issubclass(cls, Exception) else cls) if has_constructor else ''}" + (
        f" < {bases[0].__name__}" if bases else ""
    )
    fields = {field.name for field in getattr(cls, "__attrs_attrs__", ())}
    inherited = {member for base in bases for member in dir(base)}
    members = {member for base in cls.__mro__ if is_ours(base) for member in vars(base)}
    for member in sorted(members - fields - inherited):
        if member in SPECIAL_METHODS or not member.startswith("_"):
            yield from describe(f"{name}.{member}", getattr(cls, member))


def describe(name, value):
    if isinstance(value, type):
        yield from describe_class(name, value)
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield f"{'async ' * inspect.iscoroutinefunction(value)}def {name}{signature(value)}"
    else:
        yield name


def command_line():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        main(["--help"])
    parser = parse.call_args.args[0]
    commands = next(action.choices for action in parser._actions if isinstance(action.choices, dict))
    for name, command in {"": parser, **commands}.items():
        for action in command._actions:
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            if action.dest != "help":
                yield " ".join(
                    f"$ eventbus {name} {'/'.join(action.option_strings) or action.metavar}{choices}".split()
                )


def public_modules():
    found = [module.name for module in pkgutil.walk_packages(eventbus.__path__, "eventbus.") if "._" not in module.name]
    return ["eventbus", *sorted(found)]


def is_library_missing(module):
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if module.startswith("eventbus.integrations.") and not error.name.startswith("eventbus"):
            return True
        raise
    return False


def public_api(modules):
    first_names = {}
    for module in map(importlib.import_module, modules):
        for name in sorted(getattr(module, "__all__", None) or (name for name in vars(module) if name[0] != "_")):
            value, qualified = getattr(module, name), f"{module.__name__}.{name}"
            first = first_names.setdefault(id(value), qualified)
            yield from describe(qualified, value) if first == qualified else [f"{qualified} = {first}"]
    yield from command_line()


@pytest.mark.timeout(600)  # it imports every library
def test_the_public_api_is_the_recorded_one():
    missing = [module for module in public_modules() if is_library_missing(module)]
    recorded = Path(__file__).with_name("public_api.txt").read_text().splitlines()
    expected = [line for line in recorded if not any(f"{module}." in line for module in missing)]
    assert list(public_api(module for module in public_modules() if module not in missing)) == expected
    if missing:
        pytest.skip(f"the rest is as recorded, but these lack their libraries: {', '.join(missing)}")


if __name__ == "__main__":
    go_offline()
    print("\n".join(public_api(public_modules())))
