"""Prints the results of the benchmarks as tables."""

from collections.abc import Iterable, Mapping

from benchmarks.work import Result
from jaxloop.utils.terminal import print_figures

_HEADER = ["", "median", "range", "of limit", "x jaxloop", "compile", "peak", "check"]
LEGEND = """
Decoding is in time a token, around position 400. choices, chains and jaxloop's counting job are
whole processes with a cold compile; every other time leaves out loading and compiling. peak is the
process's most memory so far. gap is how far the worst chosen token lay below the best logit of an
uncached transformers pass, in standard deviations of the logits."""


def merged(results: Iterable[Result]) -> list[Result]:
    """One result for each work and side, with the repeats of all that share those."""
    firsts: dict[tuple[str, str], Result] = {}
    for result in results:
        first = firsts.setdefault((result.work, result.side), result)
        if first is not result:
            first.seconds += result.seconds
            if not result.agrees:
                first.agrees, first.check = False, result.check
    return list(firsts.values())


def print_results(results: list[Result], limits: Mapping[str, float]) -> None:
    def rows(work: str) -> list[list[str]]:
        sides = [result for result in results if result.work == work]
        limit = limits.get(work)
        ours = sides[0].median if sides[0].side == "jaxloop" else None
        lines = [[work], *(_row(result, limit, ours) for result in sides)]
        return lines if limit is None else [*lines, ["  the limit", _time(limit)]]

    print_figures(_HEADER, map(rows, dict.fromkeys(result.work for result in results)))


def _row(result: Result, limit: float | None, ours: float | None) -> list[str]:
    low, high = min(result.seconds), max(result.seconds)
    return [
        f"  {result.side}",
        _time(result.median),
        f"{_time(low)} to {_time(high)}" if len(result.seconds) > 1 else "one run",
        "-" if limit is None else f"{limit / result.median:.0%}",
        "-" if ours is None else f"{result.median / ours:.2f}",
        "-" if result.compile_seconds is None else f"{result.compile_seconds:.1f} s",
        "-" if result.peak_bytes is None else f"{result.peak_bytes / 1e9:.2f} GB",
        result.check + ("" if result.agrees else ": FAILED"),
    ]


def _time(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    decimals = 2 if seconds < 10 else 0
    return f"{seconds:,.{decimals}f} s"
