"""What Slurm's words mean: job states, pending reasons and refusals."""

import re
from typing import Literal

from ..errors import JobRefusedError
from .site import Unavailable, Unconfirmed

Phase = Literal["pending", "running", "halted", "ended", "unknown"]

_STATES: dict[Phase, str] = {
    "pending": "PENDING CONFIGURING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD EXPEDITING",
    "running": "RUNNING RESIZING SIGNALING",
    "halted": "SUSPENDED STOPPED SPECIAL_EXIT",  # it exists still, and no worker can run in it
    "ended": "COMPLETED COMPLETING CANCELLED FAILED TIMEOUT NODE_FAIL PREEMPTED BOOT_FAIL "
    "DEADLINE OUT_OF_MEMORY REVOKED STAGE_OUT",
}
_PHASES = {state: phase for phase, states in _STATES.items() for state in states.split()}

# Reasons for which a job waits until someone changes the job or the limits.
_NEVER = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)"
    r"|(Account|QOS)NotAllowed|DependencyNeverSatisfied|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w+Per(Job|Node)\w*|QOSMin\w+"
    r"|Job's (account|QOS) not permitted.*"
)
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


def phase(state: str) -> Phase:
    return _PHASES.get(state, "unknown")


def never_starts(reason: str) -> bool:
    return _NEVER.fullmatch(reason) is not None


def refusal(words: str) -> JobRefusedError:
    advice = [text for cue, text in _ADVICE.items() if re.search(cue, words, re.IGNORECASE)]
    return JobRefusedError("\n".join([f"Slurm refused the job: {words.strip()}", *advice[:1]]))


def failed_submission(words: str) -> Exception:
    """The error for what Slurm said instead of a job id."""
    if _NO_ANSWER.search(words):
        return Unconfirmed(words.strip())
    return Unavailable(words.strip()) if _BUSY.search(words) else refusal(words)
