"""Recordings whose times are chosen."""

import json


def retime(path, seconds):
    """`seconds` maps a span's name to its start and its duration. Other spans are instants at their run's start."""
    records, at = [json.loads(line) for line in path.read_text().splitlines()], {}
    for count, record in enumerate(records):
        start, duration = seconds.get(record["span.name"]) or (at[record["trace_id"]], 0)
        at.setdefault(record["trace_id"], start)
        is_end = "duration_ns" in record
        record["timestamp"] = round((start + duration * is_end) * 1e9) + count
        if is_end:
            record["duration_ns"] = round(duration * 1e9)
    path.write_text("\n".join(map(json.dumps, records)))
