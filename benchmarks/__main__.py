"""`python -m benchmarks [TOPIC...]` prints a Markdown table for each topic, and fails if a target is missed."""

import argparse
import importlib
import os
import platform
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
TOPICS = sorted(path.stem for path in FOLDER.glob("*.py") if "\ndef run(" in path.read_text("utf-8"))

# No peer may report to its makers or fetch anything.
os.environ.update(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", LITELLM_LOCAL_MODEL_COST_MAP="True")


def print_topic(topic: str) -> bool:
    module = importlib.import_module(f"benchmarks.{topic}")
    print(f"\n### {(module.__doc__ or topic).splitlines()[0].rstrip('.')}\n")
    print("| Work | Result | Target |\n| --- | --- | --- |")
    all_met = True
    for row in module.run():
        verdict = {None: "", True: ": met", False: ": **missed**"}[row.met]
        print(f"| {row.work} | {row.result} | {row.target}{verdict} |", flush=True)
        all_met = all_met and row.met is not False
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=f"any of {', '.join(TOPICS)}; all by default")
    topics = parser.parse_args().topics or sorted(TOPICS, key=lambda topic: topic != "peers")
    if unknown := set(topics) - set(TOPICS):
        parser.error(f"no such topic: {min(unknown)}")
    if len(topics) == 1:
        return 0 if print_topic(topics[0]) else 1
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores", flush=True)
    # A process for each topic, so that one's imports and patches cannot slow another.
    runs = [subprocess.run([sys.executable, "-m", "benchmarks", topic], cwd=FOLDER.parent) for topic in topics]
    return max(run.returncode != 0 for run in runs)


if __name__ == "__main__":
    sys.exit(main())
