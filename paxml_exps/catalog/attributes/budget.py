"""The attributes that give a run's length and its batch in tokens."""

import re

from paxml_exps.catalog.terms.rows import Fact, row
from paxml_exps.catalog.terms.traits import Trait
from paxml_exps.catalog.terms.value_types import INTERVAL, Type

TRAIN_TOKENS, BATCH_TOKENS = BUDGETS = "TRAIN_TOKENS", "BATCH_TOKENS"

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_AMOUNT = r"(\d{1,3}(?:,\d{3}){1,6}|\d(?:_?\d){0,30})(?:\.(\d{0,30}))?(?:e\+?(\d\d?))? ?([a-z]*)"


def tokens_in(value: object) -> int | None:
    """Reads 160e9, "160B", "4Mi" or "4,194,304". Returns None unless that is a count of tokens."""
    if isinstance(value, str) and (found := re.fullmatch(_AMOUNT, value.strip().lower())):
        whole, decimals, exponent, unit = found.groups("")
        digits = int(whole.replace(",", "") + decimals) * 10 ** int(exponent or 0)
        count, rest = divmod(digits * _UNITS.get(unit, 0), 10 ** len(decimals))
        value = None if rest else count
    if isinstance(value, int | float) and INTERVAL.accepts(value) and value <= INTERVAL.limit:
        return int(value)
    return None


_TOKENS = Type(
    "a whole number of tokens above 0, such as 160e9, 160B, 4M (4,000,000) or 4Mi (4,194,304)",
    lambda value: tokens_in(value) is not None,
).or_none()


class Budget:
    """Budget"""

    TRAIN_TOKENS: float | str | None = row(
        _TOKENS,
        "Tokens to train on. The steps and the schedule's ends follow.",
        Fact.FREE,
        family=Trait.PROTECTED,
    )
    BATCH_TOKENS: float | str | None = row(
        _TOKENS,
        "Tokens a step, on any mesh. PERCORE_BATCH_SIZE is then the limit of one pass.",
        family=Trait.PROTECTED,
    )
