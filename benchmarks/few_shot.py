"""Two few-shot jobs of lm-evaluation-harness, each side as a whole process, on the plain model.

Their rows are in the form of ARC-Easy and of GSM8K: the user's files, or else generated ones.
"""

import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from benchmarks.work import Result, Settings, cold_process
from eval.prose import PROSE

_QUESTION = "Question: {{question}}\nAnswer:"
_TOLERANCE = {"float32": 0.01, "bfloat16": 2.0, "int8": 2.0, "int4": 8.0}  # nats
_STOP = "Question:"
_TOKEN_LIMIT = 192


class FewShotJob(NamedTuple):
    name: str
    shots: int
    items: int
    task: dict[str, Any]

    @property
    def work(self) -> str:
        return f"{self.name}, {self.shots} shots, {self.items} items"


JOBS = {
    "choices": FewShotJob(
        "choices",
        5,
        150,
        {
            "output_type": "multiple_choice",
            "doc_to_choice": "{{choices.text}}",
            "doc_to_target": "{{choices.label.index(answerKey)}}",
            "metric_list": [{"metric": "acc"}],
        },
    ),
    "chains": FewShotJob(
        "chains",
        3,
        64,
        {
            "output_type": "generate_until",
            "doc_to_target": "{{answer}}",
            "generation_kwargs": {
                "until": [_STOP],
                "do_sample": False,
                "max_gen_toks": _TOKEN_LIMIT,
            },
            "metric_list": [{"metric": "exact_match"}],
        },
    ),
}


def write_task(job: FewShotJob, folder: Path, rows: Path | None, shots: Path | None) -> None:
    """Write the job's task for the harness into a new folder.

    Without a file of `rows`, they are generated. Without one of `shots`, those are the first rows.
    """
    folder.mkdir()
    if rows is None:
        rows = folder / "rows.jsonl"
        dice = random.Random(0)
        draw = _multiple_choice if job.name == "choices" else _word_problem
        rows.write_text("".join(json.dumps(draw(dice)) + "\n" for _ in range(job.items)))
    files = {"test": str(rows.resolve())} | ({"train": str(shots.resolve())} if shots else {})
    task = job.task | {
        "task": job.name,
        "dataset_path": "parquet" if rows.suffix == ".parquet" else "json",
        "dataset_kwargs": {"data_files": files},
        "test_split": "test",
        "fewshot_split": "train" if shots else "test",
        "fewshot_config": {"sampler": "first_n"},
        "doc_to_text": _QUESTION,
    }
    (folder / "task.yaml").write_text(yaml.safe_dump(task))


def ours(settings: Settings, job: FewShotJob, folder: Path) -> Iterator[Result]:
    options = {"model": settings.model, "loop": "none", "out": folder / "ours"} | settings.placing
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "jaxloop", "lm-eval", *flags, *_task_flags(job, folder)]
    seconds, peak = cold_process(command, settings)
    yield Result(job.work, "jaxloop", [seconds], None, peak)


def peer(settings: Settings, job: FewShotJob, folder: Path) -> Iterator[Result]:
    device = "cuda" if settings.platform == "gpu" else "cpu"
    flags = ["--model=hf", f"--model_args=pretrained={settings.model},dtype={settings.dtype}"]
    flags += [f"--device={device}", "--batch_size=16", f"--output_path={folder / 'peer'}"]
    command = [sys.executable, "-m", "lm_eval", "run", *flags, *_task_flags(job, folder)]
    seconds, peak = cold_process(command, settings)
    result = Result(job.work, "lm-eval's hf", [seconds], None, peak)
    pairs = list(zip(_responses(folder / "ours"), _responses(folder / "peer"), strict=True))
    yield compared(result, pairs, settings.quantize or settings.dtype)


def compared(result: Result, pairs: list[tuple[Any, Any]], precision: str) -> Result:
    """The result, marked with how well the two sides agree.

    Each pair is an item's replies, or its choices' log-probabilities, from the two sides.
    """
    if isinstance(pairs[0][0], str):
        equal = sum(a == b for a, b in pairs)
        alike = sum(a[:4] == b[:4] for a, b in pairs)  # in low precision a flipped tie changes all
        result.agrees = equal == len(pairs) if precision == "float32" else 2 * alike > len(pairs)
        result.check = f"{equal} of {len(pairs)} replies equal"
    else:
        equal = sum(a.index(max(a)) == b.index(max(b)) for a, b in pairs)
        gap = max(abs(x - y) for a, b in pairs for x, y in zip(a, b, strict=True))
        result.agrees = gap <= _TOLERANCE[precision]
        result.check = f"{equal} of {len(pairs)} answers equal, within {gap:.1g} nats"
    return result


def _responses(folder: Path) -> list[Any]:
    """Each item's reply, or its choices' log-probabilities, from the harness's latest log there."""
    lines = max(folder.rglob("samples_*.jsonl")).read_bytes().splitlines()
    by_item: list[Any] = []
    for sample in sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"]):
        outputs = [repeats[0] for repeats in sample["resps"]]  # one for each request
        if isinstance(outputs[0], str):
            by_item.append(outputs[0])
        else:
            by_item.append([float(log_probability) for log_probability, _ in outputs])
    return by_item


def _task_flags(job: FewShotJob, folder: Path) -> list[str]:
    flags = {
        "tasks": job.name,
        "include_path": folder,
        "num_fewshot": job.shots,
        "limit": job.items,
    }
    return [*(f"--{name}={value}" for name, value in flags.items()), "--log_samples"]


def _phrase(dice: random.Random, shortest: int, longest: int) -> str:
    words = PROSE.split()
    start = dice.randrange(len(words) - longest)
    return " ".join(words[start : start + dice.randint(shortest, longest)])


def _multiple_choice(dice: random.Random) -> dict[str, Any]:
    choices = {"text": [_phrase(dice, 1, 7) for _ in range(4)], "label": list("ABCD")}
    question = f"{_phrase(dice, 4, 16)} {_phrase(dice, 4, 16)}?"
    return {"question": question, "choices": choices, "answerKey": dice.choice("ABCD")}


def _word_problem(dice: random.Random) -> dict[str, Any]:
    total = dice.randint(2, 40)
    question = [f"{_phrase(dice, 8, 20)}. A shop has {total} boxes."]
    steps = []
    for day in range(1, dice.randint(3, 7)):
        more = dice.randint(2, 40)
        question.append(f"On day {day} it gets {more} more.")
        steps.append(f"After day {day} it has {total} + {more} = {total + more} boxes.")
        total += more
    answer = "\n".join([*steps, f"#### {total}"])
    return {"question": " ".join([*question, "How many boxes does it have?"]), "answer": answer}
