"""A custom task: its items, its question, and how a reply is matched with the answer."""

from collections.abc import Iterator

from eval import evaluate
from eval.tasks import Item, Task


class Doubles(Task):
    question = "What is 2 * {input}?"
    match = "numeric"

    def items(self, length: None) -> Iterator[Item]:
        for n in range(1, 25):
            yield Item(id=n, length=None, input=str(n), target=2 * n)


report = evaluate(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    Doubles(),
    methods="baseline,loop",
    loops="block:13:17x2@on=prompt",
)
print(*report.verdict, report.page, sep="\n")
