"""Clocks and random ids. Read them through this module, because tests replace them here."""

import random
import time

from eventbus._support.fork import after_fork

# A generator of our own: random.seed() must not repeat ids, and ids must not advance `random`.
_generator = random.Random()
after_fork(_generator.seed)

wall_ns = time.time_ns
monotonic_ns = time.perf_counter_ns
random_bits = _generator.getrandbits


def format_uuid(bits: int) -> str:
    # Hyphens every four digits, then the version and variant of a random UUID.
    groups = bits.to_bytes(16).hex("-", 2)
    return f"{groups[:4]}{groups[5:15]}4{groups[16:20]}a{groups[21:29]}{groups[30:34]}{groups[35:]}"


def new_uuid() -> str:
    return format_uuid(random_bits(128))


def new_span_id() -> str:
    return (random_bits(64) or 1).to_bytes(8).hex()


def new_trace_id() -> str:
    return (random_bits(128) or 1).to_bytes(16).hex()


def new_request_id() -> str:
    return "call_" + random_bits(96).to_bytes(12).hex()
