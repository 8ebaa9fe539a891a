"""The page of `jaxloop trace`."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from eval.analysis.results import Results
from eval.report import plots
from eval.report.page import Figure, Page, Quotes, Section, Table
from eval.report.plots import Axis
from eval.report.tables import UNDEFINED, number
from eval.store.entries import Trace

_BLOWS_UP = 3  # times the norm after the first pass
_SETTLES = 0.5  # times the first change between passes
_FIGURES = {
    "norm": (Axis("Norm", "log"), "The size of the hidden state."),
    "change": (Axis("Change", "log"), "The size of what each step adds."),
    "cosine": (Axis("Cosine"), "The cosine to the state one step before."),
}


def page(results: Results) -> Page:
    traces = list(results.folder.read(Trace))
    labels = {trace.schedule: results.naming.label(trace.schedule) for trace in traces}
    traces = [replace(trace, schedule=labels[trace.schedule]) for trace in traces]
    figures = []
    for name, (axis, caption) in _FIGURES.items() if traces else ():
        series = {trace.schedule: list(enumerate(getattr(trace, name))) for trace in traces}
        draw = partial(plots.lines, series, Axis("Step"), axis)
        figures.append(Figure(f"trace-{name}", caption, draw))
    opening = ["The hidden state of the prompt's last token, on this one prompt."]
    opening += [account(one, traces[0]) + _reading(one) + _rerouting(one) for one in traces[1:]]
    tables = {trace.schedule: [_steps(trace), *_readouts(trace)] for trace in traces}
    return Page(
        f"A trace of {Path(results.settings['model']).name}",
        opening,
        figures,
        [
            Section("The prompt", [Quotes("", [("", results.settings["text"])])]),
            *(Section(label, its_tables) for label, its_tables in tables.items()),
        ],
        [
            table._replace(header=[label, *table.header[1:]])
            for label, its_tables in tables.items()
            for table in its_tables
        ],
    )


def _steps(trace: Trace) -> Table:
    lines = [
        [
            "embedding" if layer is None else f"{step}: layer {layer}",
            *map(number, (trace.norm[step], trace.change[step], trace.drift[step])),
            UNDEFINED if trace.cosine[step] is None else f"{trace.cosine[step]:.3f}",
            _top_tokens(trace.tokens[step]),
        ]
        for step, layer in enumerate(trace.layers)
    ]
    caption = (
        "Change and cosine are from the step before, and drift is the change since the same layer "
        "last ran. The tokens are the logit lens: what the final norm and the head read there."
    )
    header = ["step", "norm", "change", "drift", "cosine", "tokens"]
    if trace.rerouted is not None:
        header.insert(-1, "rerouted")
        for line, share in zip(lines, trace.rerouted, strict=True):
            line.insert(-1, UNDEFINED if share is None else f"{share:.0%}")
        caption += (
            " Rerouted is the share of all the prompt's tokens that go to any other expert than "
            "they did when this layer first ran."
        )
    return Table(header, [lines], caption)


def _readouts(trace: Trace) -> list[Table]:
    if trace.readouts is None or trace.readout_change is None:
        return []
    by_pass = enumerate(zip(trace.readout_change, trace.readouts, strict=True), 1)
    lines = [[str(k), number(change), _top_tokens(tokens)] for k, (change, tokens) in by_pass]
    caption = (
        "A readout is what the model predicts if the loop stops after that pass, before any "
        "contrast. Its change is the KL divergence from the pass before, in nats."
    )
    return [Table(["pass", "change", "readout"], [lines], caption)]


def _top_tokens(tokens: list[tuple[str, float]]) -> str:
    return "  ".join(f"{token!r} {chance:.0%}" for token, chance in tokens)


def _reading(trace: Trace) -> str:
    if not trace.readouts or not all(trace.readouts):
        return ""
    first, last = (_top_tokens(trace.readouts[index][:1]) for index in (0, -1))
    return f" Its readout goes from {first} after the first pass to {last} after the last."


def _rerouting(trace: Trace) -> str:
    shares = [share for share in trace.rerouted or () if share is not None]
    if not shares:
        return ""
    return f" A repeated layer sends {fmean(shares):.0%} of the tokens to other experts."


def account(trace: Trace, plain: Trace) -> str:
    """A few sentences on whether a loop settles or blows up.

    It is judged on the outputs of the layer that runs most often, or the last of several such.
    """
    if None in trace.norm:
        return f"{trace.schedule} blows up: the state overflows at step {trace.norm.index(None)}."
    counts = Counter(trace.layers[1:])
    layer = max(reversed(trace.layers[1:]), key=counts.__getitem__)
    steps = [step for step, step_layer in enumerate(trace.layers) if step_layer == layer]
    first, last = trace.norm[steps[0]] or 0.0, trace.norm[steps[-1]] or 0.0
    end, plain_end = trace.norm[-1] or 0.0, plain.norm[-1] or 0.0
    ending = f"The final norm is {number(end)}, against the plain model's {number(plain_end)}."
    if len(steps) < 2:
        return f"{trace.schedule} repeats no layer. {ending}"
    early, late = trace.drift[steps[1]] or 0.0, trace.drift[steps[-1]] or 0.0
    if last > _BLOWS_UP * first:
        finding = "blows up"
    elif len(steps) < 3:
        finding = "has too few passes to show a trend"
    else:
        finding = "settles" if late <= _SETTLES * early else "neither settles nor blows up"
    drift = f", and its drift from {number(early)} to {number(late)}" if len(steps) > 2 else ""
    return (
        f"{trace.schedule} {finding}: over {len(steps)} passes of layer {layer}, the norm goes "
        f"from {number(first)} to {number(last)}{drift}. {ending}"
    )
