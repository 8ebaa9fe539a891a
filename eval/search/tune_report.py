"""The page of `jaxloop tune`, and its tune.json and schedule files."""

from eval.analysis.results import Results
from eval.analysis.summary import Row
from eval.report import plots, sections
from eval.report.page import Block, Figure, Page, Section
from eval.report.plots import Axis
from eval.runs.folder import RunFolder, Scores, Training
from eval.search import confirmation
from eval.search.confirmation import described, signed
from eval.search.evidence import PLAIN, Evidence, ScoreTable
from jaxloop.schedule import Schedule

_REPEAT = "repeat it with another --seed, since one training may be lucky"
_USE_CONTROL = "use control.json, which repeats no layer and beats the plain model"
_KEEP_PLAIN = "keep the plain model, which tuning with no repeats is not shown to beat either"


def report(folder: RunFolder) -> tuple[list[Row], Page]:
    (results,) = Results.read(folder)
    evidence = Evidence(results.settings, ScoreTable(folder.read(Scores)))
    depth = results.settings["config"]["num_layers"]
    trained = {"control" if t.schedule == PLAIN else "looped": t for t in folder.read(Training)}
    learned = {
        arm: Schedule.parse(each.schedule, depth).with_scales(each.scales)
        for arm, each in trained.items()
    }
    names = list(map(str, learned.values()))
    opening, heldout = confirmation.UNFINISHED, []
    if len(learned) == 2 and confirmation.is_complete(results, evidence, names):
        control, looped = str(learned["control"]), str(learned["looped"])
        results, found = confirmation.confirm(results, looped, control)
        findings = confirmation.findings(results, evidence, found)
        findings |= {"control": control, "control_gain": evidence.gain(control).mean}
        helps = confirmation.is_confirmed(results.verdict(control))
        folder.write_findings(
            "tune",
            findings,
            confirmation.labelled(learned["looped"], results, findings["confirmed"]),
            confirmation.labelled(learned["control"], results, helps),
        )
        otherwise = _USE_CONTROL if helps else _KEEP_PLAIN
        opening = confirmation.opening(
            results, found, "the tuned loop", "its control", (_REPEAT, otherwise)
        )
        arms = {str(schedule): f"{arm}, {schedule}" for arm, schedule in learned.items()}
        said = [_gains(evidence, control, looped), confirmation.flattening(evidence, looped)]
        heldout = confirmation.heldout_sections(results, evidence, arms, said)
    training = Section("The training", _training(trained) if trained else [], folded=True)
    parts = [*heldout[:1], training, *heldout[1:], sections.provenance(results)]
    title = sections.title(results, "Learned scales for")
    return results.rows, Page(title, opening, parts, results.verdicts if heldout else ())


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
