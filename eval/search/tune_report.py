"""The page of `jaxloop tune`, and its tune.json and schedule files."""

from eval.methods import BASELINE, CONSTANT
from eval.report import plots, sections, verdict
from eval.report.page import Block, Figure, Page, Section
from eval.report.plots import Axis
from eval.report.tables import percent
from eval.results import Results
from eval.run_folder import RunFolder, Scores, Training
from eval.search import confirmation
from eval.search.confirmation import described, signed
from eval.search.evidence import PLAIN, Evidence, ScoreTable
from eval.summary import Row
from jaxloop.schedule import Schedule


def report(folder: RunFolder) -> tuple[list[Row], Page]:
    (results,) = Results.read(folder)
    evidence = Evidence(results.settings, ScoreTable(folder.read(Scores)))
    depth = results.settings["config"]["num_layers"]
    trained = {"control" if t.schedule == PLAIN else "looped": t for t in folder.read(Training)}
    learned = {
        arm: Schedule.parse(each.schedule, depth).with_scales(each.scales)
        for arm, each in trained.items()
    }
    opening, heldout = confirmation.UNFINISHED, []
    if len(learned) == 2 and evidence.covers(list(map(str, learned.values()))):
        control, looped = str(learned["control"]), str(learned["looped"])
        findings = confirmation.findings(results, evidence, looped, control)
        findings |= {"control": control, "control_gain": evidence.gain(control).mean}
        folder.write_findings("tune", findings, learned["looped"], learned["control"])
        opening = _verdict(results, evidence, control, looped)
        arms = {str(schedule): f"{arm}, {schedule}" for arm, schedule in learned.items()}
        heldout = confirmation.heldout_sections(results, evidence, arms)
    training = Section("The training", _training(trained) if trained else [])
    parts = [*heldout[:1], training, *heldout[1:], sections.provenance(results)]
    return results.rows, Page(sections.title(results, "Learned scales for"), opening, parts)


def _verdict(results: Results, evidence: Evidence, control: str, looped: str) -> list[str]:
    gain, right = evidence.gain(looped, control), confirmation.accuracies(results)
    headline = (
        "Not confirmed: the tuned loop is not shown to beat",
        "Confirmed: the tuned loop beats",
        "Not confirmed: the tuned loop is worse than",
    )[gain.test.sign]
    paragraphs = [
        f"{headline} the same tuning with no repeats, on held-out items.",
        f"In the log-probability of the right answer, the control gains "
        f"{signed(evidence.gain(control).mean)} over the plain model, and the tuned loop "
        f"{signed(evidence.gain(looped).mean)}. Only the difference is credited to looping: "
        f"{described(gain)}, on {len(evidence.heldout):,} items. That interval covers the choice "
        "of items, and not the luck of one training, so repeat it with other seeds.",
        confirmation.flattening(evidence, looped),
    ]
    if set(arms := (BASELINE, control, looped, CONSTANT)) <= set(right):
        plain, without, repeated, constant = (percent(right[m]) for m in arms)
        paragraphs.append(
            f"Generated answers are right for {plain} of those items with the plain model, "
            f"{without} with the control and {repeated} with the tuned loop. A constant guess "
            f"gets {constant}."
        )
    return paragraphs + verdict.unfinished(results)


def _training(trained: dict[str, Training]) -> list[Block]:
    losses = {arm: each.losses for arm, each in trained.items()}
    png = plots.lines(losses, Axis("Update"), Axis("Loss, nats an item", "log"))
    blocks: list[Block] = [Figure("training", "The loss on each update's search items.", png)]
    for arm, each in trained.items():
        attention, mlp = zip(*each.scales, strict=True)
        png = plots.lines({"attention": attention, "MLP": mlp}, Axis("Step"), Axis("Scale"))
        blocks.append(Figure(f"scales-{arm}", f"The learned scales: {arm}.", png))
    return blocks
