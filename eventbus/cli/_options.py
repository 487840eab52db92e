"""Options that several commands share."""

import argparse

from eventbus import MASKED, REDACTED, UNMASKED
from eventbus.listeners import Price

POLICIES = {"masked": MASKED, "redacted": REDACTED, "unmasked": UNMASKED}


def add_masking_option(parser: argparse.ArgumentParser, purpose: str, default: str = "redacted") -> None:
    parser.add_argument("--masking", choices=POLICIES, default=default, help=f"{purpose} (default: {default})")


def add_price_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--price",
        action="append",
        default=[],
        type=_parse_price,
        metavar="MODEL=IN,OUT",
        help="US dollars for a million tokens, as in my-model=0.5,1.5; a third number is for cached input; repeatable",
    )


def _parse_price(text: str) -> tuple[str, Price]:
    model, _, numbers = text.rpartition("=")
    rates = numbers.split(",")
    if not model or len(rates) not in (2, 3):
        raise argparse.ArgumentTypeError(f"expected MODEL=IN,OUT, as in my-model=0.5,1.5, not {text!r}")
    try:
        return model, Price(rates[0], rates[1], cached=rates[2] if rates[2:] else None)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
