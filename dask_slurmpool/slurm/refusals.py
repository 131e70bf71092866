"""What Slurm means when it does not take a job."""

import re

from ..errors import JobRefusedError
from .site import Unavailable, Unconfirmed

_NO_ANSWER = re.compile(r"Socket timed out|Zero Bytes were|Connection reset", re.IGNORECASE)
_BUSY = re.compile(
    r"Unable to contact slurm controller|standby mode|Rate limit|temporarily|try again"
    r"|Max(Submit)?Jobs?\w*Limit|Grp(Submit)?JobsLimit|Connection refused|problem talking to",
    re.IGNORECASE,
)
_ADVICE = {
    "PartitionTimeLimit|time limit|WallDuration": "Shorten `walltime`, or choose another `queue`.",
    "account": "Check `account` and `queue`.",
    "invalid partition": "Check `queue`; `sinfo --summarize` lists the partitions.",
    "exclusive|whole node|MaxCpuPer": "With exclusive=False the pool asks for part of a node.",
}


def refusal(words: str) -> JobRefusedError:
    advice = [text for cue, text in _ADVICE.items() if re.search(cue, words, re.IGNORECASE)]
    return JobRefusedError("\n".join([f"Slurm refused the job: {words.strip()}", *advice[:1]]))


def failed_submission(words: str) -> Exception:
    """The error for what Slurm said instead of a job id."""
    if _NO_ANSWER.search(words):
        return Unconfirmed(words.strip())
    return Unavailable(words.strip()) if _BUSY.search(words) else refusal(words)
