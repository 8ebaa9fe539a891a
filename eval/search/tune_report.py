"""The page of `jaxloop tune`, and its findings."""

from eval.analysis.results import Results
from eval.report import plots, sections
from eval.report.page import Block, Figure, Page, Section
from eval.report.plots import Axis
from eval.runs.rows import Scores, Training
from eval.search import confirmation
from eval.search.confirmation import described, signed
from eval.search.evidence import PLAIN, Evidence, ScoreTable
from jaxloop.schedule import recorded_schedule

_REPEAT = "repeat it with another --seed, since one training may be lucky"
_USE_CONTROL = "use control.json, which repeats no layer and beats the plain model"
_KEEP_PLAIN = "keep the plain model, which tuning with no repeats is not shown to beat either"


def page(results: Results) -> Page:
    evidence = Evidence(results.settings, ScoreTable(results.folder.read(Scores)))
    depth = results.settings["config"]["num_layers"]
    trained = {
        "control" if t.schedule == PLAIN else "looped": t for t in results.folder.read(Training)
    }
    learned = {
        arm: recorded_schedule(each.schedule, depth).with_scales(each.scales)
        for arm, each in trained.items()
    }
    names = list(map(str, learned.values()))
    opening, heldout, findings = confirmation.UNFINISHED, [], None
    if len(learned) == 2 and confirmation.is_complete(results, evidence, names):
        control, looped = str(learned["control"]), str(learned["looped"])
        results, found = confirmation.confirm(results, looped, control)
        findings = confirmation.findings(results, evidence, found)
        findings |= {"control": control, "control_gain": evidence.gain(control).mean}
        helps = confirmation.is_confirmed(results.verdict(control))
        findings["control_confirmed"] = helps
        otherwise = _USE_CONTROL if helps else _KEEP_PLAIN
        opening = confirmation.opening(
            results, found, "the tuned loop", "its control", (_REPEAT, otherwise)
        )
        arms = {str(schedule): f"{arm}, {schedule}" for arm, schedule in learned.items()}
        said = [
            _gains(evidence, control, looped),
            confirmation.temperature_control(evidence, looped),
        ]
        heldout = confirmation.heldout_sections(results, evidence, arms, said)
    training = Section("The training", _training(trained) if trained else [], folded=True)
    parts = [*heldout[:1], training, *heldout[1:]]
    title = sections.title(results, "Learned scales for")
    return Page(title, opening, parts, results.verdicts if heldout else (), findings)


def _gains(evidence: Evidence, control: str, looped: str) -> str:
    return (
        "The control is the same tuning with no repeats. In the log-probability of the right "
        f"answer it gains {signed(evidence.gain(control).mean)} over the plain model, and the "
        f"tuned loop {signed(evidence.gain(looped).mean)}. Only the difference is credited to "
        f"looping: {described(evidence.gain(looped, control))}, on {len(evidence.heldout):,} "
        "items. That interval covers the choice of items, and not the luck of one training."
    )


def _training(trained: dict[str, Training]) -> list[Block]:
    losses = {arm: each.losses for arm, each in trained.items()}
    png = plots.lines(losses, Axis("Update"), Axis("Loss, nats an item", "log"))
    blocks: list[Block] = [Figure("training", "The loss on each update's search items.", png)]
    for arm, each in trained.items():
        attention, mlp = zip(*each.scales, strict=True)
        png = plots.lines({"attention": attention, "MLP": mlp}, Axis("Step"), Axis("Scale"))
        blocks.append(Figure(f"scales-{arm}", f"The learned scales: {arm}.", png))
    return blocks
