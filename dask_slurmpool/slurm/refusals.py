"""What Slurm means when it does not take a job. The texts are those of its `slurm_errno.c`."""

import re

from ..model.jobs import Prognosis
from .site import NotSubmitted, Unavailable, Unconfirmed

_NO_ANSWER = re.compile(
    r"Socket timed out|Zero Bytes were|Connection reset|Message receive failure", re.IGNORECASE
)
# The first that matches decides.
_PROGNOSES: dict[Prognosis, str] = {
    "transient": (
        r"Unable to contact slurm controller|standby mode|Rate limit|Connection refused"
        r"|Communication connection failure|Message send failure|problem talking to"
        r"|Munge|authentication (error|credential)|Cannot allocate memory"
        r"|Resource temporarily unavailable|Slurm temporarily unable|Unable to create job record"
        r"|(Max|Grp)(Submit)?Jobs?\w*(Limit|PerAccount)|submissions disabled"
        r"|Required (partition|node) not available|Requested nodes are busy"
    ),
    "terminal": (
        r"Invalid (partition|account|qos|feature|generic resource|license|wckey|node name)"
        r"|Invalid (\S+ |time limit )specification|No partition specified|group not permitted"
        r"|time limit is invalid|reservation is invalid|Access denied to requested reservation"
        r"|(Memory specification|CPU count per node) can not be satisfied"
        r"|More processors requested than permitted|Node count specification invalid"
        r"|(QOS|Assoc)Max\w+Per(Job|Node)|QOSMin\w+|Job dependency problem"
        r"|(unrecognized|invalid) option"
    ),
    "try again": r"try again|temporarily",
}


def failed_submission(words: str) -> Unavailable | NotSubmitted:
    """The error for what Slurm said instead of a job id."""
    words = words.strip()
    if _NO_ANSWER.search(words):
        return Unconfirmed(words)
    for prognosis, pattern in _PROGNOSES.items():
        if re.search(pattern, words, re.IGNORECASE):
            return (
                Unavailable(words) if prognosis == "transient" else NotSubmitted(words, prognosis)
            )
    return NotSubmitted(words or "It gave no reason.", "unknown")


def srun_met_outage(output: str) -> bool:
    errors = "\n".join(re.findall(r"^srun: error: .*", output, re.MULTILINE))
    return isinstance(failed_submission(errors), Unavailable)
