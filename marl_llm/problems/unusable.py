"""The rule for rows that cannot be used: a few are left out with a warning, and many are an error."""

from collections.abc import Sequence

from marl_llm.errors import InputError
from marl_llm.problems.earlier import tolerated
from marl_llm.problems.text import warn_once

_ONE_IN = 10  # a few is at most one row in this many
_NAMED_PLACES = 50
_NAMED_REASONS = 5


def report_unusable(source: str, total: int, faults: Sequence[tuple[str, str]], version: object = ()) -> None:
    """Warns that these of `total` rows are left out, or raises InputError if they are more than a tenth.

    A fault is a place, such as "line 12" or an `Origin.place`, and a reason. The same warning is given
    once in a process, and again only for another `version` of the source.
    """
    if not faults:
        return
    named = [(place.removeprefix(f"{source}, "), why.rstrip(".")) for place, why in faults[:_NAMED_PLACES]]
    places = "; ".join(place for place, _ in named)
    if len(faults) > len(named):
        places += f"; and {len(faults) - len(named):,} more"
    are_many = len(faults) * _ONE_IN > total
    if are_many and not (len(faults) < total and tolerated("a file may have many unusable rows")):
        place, why = named[0]
        advice = f"Mend or remove them: {places}."
        if len(faults) == total > 1:  # then the layout is at fault, and not the rows
            advice = "If a field was read from the wrong column, name the right one in 'fields'."
        raise InputError(
            f"{source}, {place}: {why}. {len(faults):,} of {total:,} rows cannot be used, "
            f"and at most 1 in {_ONE_IN} is left out. {advice}"
        )
    first_places: dict[str, str] = {}
    for place, why in named:
        first_places.setdefault(why, place)
    reasons = " ".join(f"At {place}: {why}." for why, place in list(first_places.items())[:_NAMED_REASONS])
    warn_once(
        f"{source}: left out {len(faults):,} of {total:,} rows as unusable ({places}). {reasons}", version
    )
