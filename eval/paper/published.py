"""What the paper reports. None of it was measured by jaxloop."""

from typing import NamedTuple

MODEL = "Qwen2.5-72B"


class Published(NamedTuple):
    accuracy: float
    mae: float
    valid: float = 1.0


# A length -> the baseline, per-layer recurrence over layers 20 to 40, and chain of thought.
MAIN_TABLE = {
    30: (Published(0.11, 2.57), Published(0.14, 1.52), Published(0.39, 0.80)),
    45: (Published(0.02, 4.52), Published(0.04, 3.96), Published(0.28, 2.45)),
    60: (Published(0.00, 6.72), Published(0.03, 6.28), Published(0.22, 3.14)),
    80: (Published(0.00, 12.42), Published(0.03, 6.96), Published(0.09, 5.58)),
    100: (Published(0.02, 13.97), Published(0.03, 7.20), Published(0.00, 12.10, 0.98)),
    130: (Published(0.01, 14.42), Published(0.03, 9.40), Published(0.00, 16.61, 0.89)),
}
LONG = 100  # the length from which its loop beats chain of thought

CLAIMS = {
    "main": "Looping the middle layers counts better than the plain model.",
    "lengths": f"From {LONG} letters on, it also counts better than chain of thought.",
    "time": "It is over ten times faster than chain of thought, which needs over 600 s for "
    "130 letters.",
    "depth": "The error falls as steps are added, in whichever order the layers repeat.",
    "failures": "Repeating the first layers, the last or all of them ruins the output, as does "
    "about 8 times the trained depth.",
    "recall": "Looping does not help to recall facts.",
}
