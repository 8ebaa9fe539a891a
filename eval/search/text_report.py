"""What the held-out loss says of a tuning on plain text or conversations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eval.analysis import stats
from eval.analysis.results import Results
from eval.report.page import Table
from eval.report.tables import between, number
from eval.search.confirmation import MORE_SEEDS, Claim, Learned, doubt_of_one_training
from eval.search.evidence import PLAIN, Evidence

_COMPARE = "give schedule.json and control.json to --loop, on the tasks that matter to you"


class Healing(NamedTuple):
    opening: list[str]
    table: Table
    findings: dict[str, Any]


def healing(
    results: Results, evidence: Evidence, pairs: Sequence[tuple[str, str]], learning: Learned
) -> Healing:
    """The opening lines, the table and the findings of a tuning that has no grades.

    `pairs` has the names of the trained loop and its control, for each seed.
    """
    looped, control = pairs[0]
    groups = results.settings["heldout_ids"]
    tokens = results.settings["passage_tokens"]  # that are scored in a group, on average

    def losses(name: str) -> np.ndarray:
        scores = evidence.table.scores[name]
        return np.array([-sum(scores[id] for id in group) / tokens for group in groups])

    def change(sides: Sequence[tuple[str, str]]) -> stats.Paired:
        differences = np.array([losses(ours) - losses(theirs) for ours, theirs in sides])
        if not np.isfinite(differences).all():
            return stats.Paired(len(groups), stats.Estimate(np.inf), 1.0)
        return stats.over_seeds(differences) if len(sides) > 1 else stats.paired(differences[0])

    names = {"the plain model": PLAIN, "the untrained loop": results.settings["loop"]}
    names |= {"the control": control, "the trained loop": looped}
    means = {label: float(losses(name).mean()) for label, name in names.items()}
    beyond = change(pairs)
    tests = {"its control": beyond, "the plain model": change([(loop, PLAIN) for loop, _ in pairs])}
    claim = Claim(
        "the trained loop",
        {other: -test.sign for other, test in tests.items()},
        ("a lower loss", "a higher loss"),
        doubt_of_one_training(learning),
    )
    differences = " and ".join(
        f"{test.difference.value:+.3f} (interval {between(test.difference, '{:+.3f}'.format)}) "
        f"from {other}"
        for other, test in tests.items()
    )
    if len(pairs) > 1:
        over = f"over {len(pairs)} trainings a side"
    else:
        over = "from one training a side, so without their variation"
    opening = [
        claim.headline,
        f"Loss: {'; '.join(f'{loss:.3f} for {label}' for label, loss in means.items())}.",
        f"Difference, in nats a token: {differences}, {over}.",
        f"Next: {MORE_SEEDS if claim.is_ahead and claim.doubt else _COMPARE}.",
    ]
    rows = [
        [label, f"{means[label]:.3f}", number(results.losses.get(name))]
        for label, name in names.items()
    ]
    caption = f"In nats a token, on {len(groups):,} held-out texts and on a page of English."
    controls_against_plain = change([(name, PLAIN) for _, name in pairs])
    findings = {
        "best": looped,
        "confirmed": claim.is_confirmed,
        "control": control,
        "control_confirmed": controls_against_plain.sign < 0,
        "loss": {name: means[label] for label, name in names.items()},
        "difference": beyond.difference.value,
        "interval": beyond.difference[1:],
    }
    table = Table(["model", "held-out loss", "prose loss"], [rows], caption)
    return Healing(opening, table, findings)
