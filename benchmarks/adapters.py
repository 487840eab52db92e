"""What an adapter adds to its library's own CPU time, on the scripted run of the shared scenarios.

`python -m benchmarks.adapters NAME...` measures only the drivers whose names start so.
"""

import contextlib
import importlib
import statistics
import sys
import time
from collections.abc import Iterator

import eventbus
from benchmarks.harness import Row, duration
from benchmarks.server import server_for
from tests.adapters.driver import Driver, all_drivers
from tests.offline import go_offline

ROUNDS = 300
SECONDS = 20
# In each round. The best counts, as patching a class empties the interpreter's caches, which take some runs to fill.
RUNS = 3


def cpu_time(driver: Driver, url: str, case: str) -> float:
    with contextlib.ExitStack() as stack:
        if case != "off":
            stack.enter_context(eventbus.instrument(libraries=[driver.adapter]))
        if case == "one listener":
            stack.enter_context(eventbus.register_event_listeners([lambda event: None]))
        times = []
        for _ in range(RUNS):
            started = time.process_time()
            driver.tell(url)
            times.append(time.process_time() - started)
        return min(times)


def measure(name: str, driver: Driver) -> Iterator[Row]:
    for module in driver.needs:
        importlib.import_module(module)
    cases = ["off", "one listener", "no listener"]
    rounds: list[dict[str, float]] = []
    with server_for(type(driver)().story) as url, contextlib.closing(driver):
        cpu_time(driver, url, "one listener")
        deadline = time.monotonic() + SECONDS
        while len(rounds) < 40 or (len(rounds) < ROUNDS and time.monotonic() < deadline):
            cases.append(cases.pop(0))
            rounds.append({case: cpu_time(driver, url, case) for case in cases})
    own = duration(statistics.median(times["off"] for times in rounds))
    for case in ("one listener", "no listener"):
        added = statistics.median(times[case] / times["off"] for times in rounds) - 1
        yield Row(f"{name}, {case}", f"{added:+.1%} on {own}")


def run(*prefixes: str) -> Iterator[Row]:
    go_offline()
    for name, driver in all_drivers().items():
        if not (name.startswith(prefixes) if prefixes else driver.is_benchmarked):
            continue
        try:
            yield from measure(name, driver())
        except ModuleNotFoundError as error:
            yield Row(name, f"not measured: {error.name} is not installed")


if __name__ == "__main__":
    for row in run(*sys.argv[1:]):
        print(*row, sep=" | ", flush=True)
