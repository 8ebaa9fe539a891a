"""Which row of some learned weights each step of a path uses."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jaxloop.schedule.learned import INJECT, MAP, PASS_LORA, WEIGHT_KINDS, LearnedWeights
from jaxloop.schedule.spans import Form
from jaxloop.schedule.steps import FIRST_PASS, LATER_PASS, Step


def with_rows(steps: Sequence[Step], weights: LearnedWeights, form: Form) -> Iterator[Step]:
    """The steps of `form`, each with its row of these weights."""
    place = WEIGHT_KINDS.index(weights.kind)
    row_of_layer = {layer: row for row, layer in enumerate(weights.layers, 1)}
    entries = dict(form.entries())
    pass_starts = {
        unit.after(passes): LATER_PASS if passes else FIRST_PASS
        for unit in form.units()
        for passes in range(unit.span.passes)
    }
    earlier_runs: Counter[int] = Counter()  # of each layer
    for index, step in enumerate(steps):
        row = row_of_layer.get(step.layer, 0)
        if weights.kind == MAP and not weights.layers:
            row = 0 if index not in entries else 2 if entries[index] else 1
        elif weights.kind == PASS_LORA and row:
            last_pass = weights.rows // len(weights.layers) - 1
            row += min(earlier_runs[step.layer], last_pass) * len(weights.layers)
        elif weights.kind == INJECT and row:
            step = step._replace(starts_pass=pass_starts.get(index, 0))
            row = row if step.starts_pass == LATER_PASS else 0
        earlier_runs[step.layer] += 1
        yield step._replace(learned=(*step.learned[:place], row, *step.learned[place + 1 :]))
