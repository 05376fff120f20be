"""Refuses a file whose answers a grader can match only as literal text, so that right replies would lose."""

from collections.abc import Callable, Sequence

from marl_llm.problems import FileError, Row, spread, tolerated

_SAMPLE = 48


def refuse_literal_answers(
    rows: Sequence[Row], answers: Callable[[Row], list[str]], is_readable: Callable[[str], bool], advice: str
) -> None:
    """Raises FileError if over a third of a sample of `rows` have no answer that the grader can read.

    Even good benchmarks have a few, such as a date among formulas.

    Args:
        rows: those of one file.
        answers: gives a row's accepted answers.
        is_readable: says whether the grader would match an answer in a reply's own words.
        advice: ends the message.
    """
    sampled = []
    for row in spread(rows, _SAMPLE):
        try:
            sampled.append(answers(row))
        except (ValueError, LookupError, TypeError):  # the row is named when it is parsed
            continue
    literal = [accepted[0] for accepted in sampled if accepted and not any(map(is_readable, accepted))]
    if 3 * len(literal) > len(sampled) and not tolerated("answers match only as literal text"):
        examples = " and ".join(f"{answer!r:.80}" for answer in literal[:2])
        raise FileError(
            f"{len(literal)} of {len(sampled)} sampled answers of this file can be matched only as literal "
            f"text, such as {examples}. {advice}"
        )
