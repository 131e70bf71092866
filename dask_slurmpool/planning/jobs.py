"""Move a job one step. `model/jobs.py` lists the states and their timeouts."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..errors import JobRefusedError, LaunchError
from ..model import tunables
from ..model.events import (
    Event,
    JobEnded,
    JobFailed,
    JobGranted,
    JobQueued,
    JobRefused,
    JobRetimed,
    NodeLost,
    NodesReady,
    Notice,
)
from ..model.failures import Fault
from ..model.jobs import (
    Cancelling,
    Ending,
    Grant,
    Job,
    JobState,
    JobStatus,
    Prognosis,
    Progress,
    Queued,
    Running,
    Starting,
    Submitting,
    Unanswered,
    Unsent,
)
from ..model.ledger import NodeKey
from ..node.lease import NO_PYTHON, NO_ROUTE
from .failures import backoff

# Slurm counts time in whole seconds, and a query takes a while.
_SAME_END_SECONDS = 5
# Reasons for which a job waits until someone changes it, in whichever partition.
_NEVER_ANYWHERE = re.compile("DependencyNeverSatisfied")
# The same, in the one partition that Slurm looked at last.
_NEVER_HERE = re.compile(
    r"PartitionTimeLimit|MaxMemPerLimit|(QOS|Assoc)Max\w+Per(Job|Node)\w*|QOSMin\w+"
)
# Slurm also gives these while nodes are down, or its database is away, or it is reconfigured.
_DOUBTFUL = re.compile(
    r"Partition(NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
    r"|Job's (account|QOS) not permitted.*"
)
_ADVICE = {
    "PartitionTimeLimit|time limit|WallDuration": "Shorten `walltime`, or choose another `queue`.",
    "account": "Check `account` and `queue`.",
    "invalid partition": "Check `queue`; `sinfo --summarize` lists the partitions.",
    "exclusive|whole node|MaxCpuPer": "Without exclusive=True, the pool asks for part of a node.",
}


class Step(NamedTuple):
    """A job's next state, and what the reconciler must hear of it. None forgets the job."""

    state: JobState | None
    events: Sequence[Event] = ()


class FailedStart(NamedTuple):
    """The job got nodes and never took its lease. What it printed may tell why."""

    why: str
    nodes: tuple[str, ...]
    certain: bool  # or else something outside may have ended it, such as scancel


def refusal(words: str) -> JobRefusedError:
    advice = [text for cue, text in _ADVICE.items() if re.search(cue, words, re.IGNORECASE)]
    return JobRefusedError("\n".join([f"Slurm refused the job: {words.strip()}", *advice[:1]]))


def released(job: Job, now: float, *events: Event) -> Step:
    match job.state:
        case Cancelling() | Ending():
            return Step(job.state, events)
        case Queued() | Starting() | Running() as state if job.request:
            lost = isinstance(state, Running) and state.lost
            return Step(Cancelling(state.id, now, lost), events)
    return Step(None, events)  # it does not exist, or is the user's


def cancel_at(state: Cancelling) -> float:
    """A lost job first gets a moment to end by itself, so that its final state tells why."""
    return state.since + tunables.GRACE * state.lost


def after_failed_submission(
    job: Job, prognosis: Prognosis, words: str, granted_before: bool, now: float
) -> Step:
    assert isinstance(job.state, Submitting)
    assert job.request
    before = job.state.before
    failures = 0 if prognosis == "transient" else before.failures + 1
    refused_since = (before.refused_since or now) if prognosis == "terminal" else None
    if granted_before:
        give_up = refused_since is not None and now - refused_since >= tunables.REFUSAL_TIMEOUT
    else:
        tries = {"terminal": 1, "unknown": tunables.UNKNOWN_TRIES}
        give_up = failures >= tries.get(prognosis, tunables.TRY_AGAIN_TRIES)
    if give_up or prognosis == "certain":
        return Step(None, [JobRefused(job.allocation, refusal(words))])
    if prognosis == "unknown" and not granted_before:
        return Step(Unsent(failures))  # it works or raises in a moment
    reason, kind = one_line(words), job.request.kind.name
    text = f"Slurm did not take a job for kind {kind!r}, and the pool will try again: {reason}"
    events = JobQueued(job.allocation, None, reason), Notice(text, ("not taken", kind, prognosis))
    return Step(Unsent(failures, refused_since), events)


def retry_delay(attempt: int, next_end: float, now: float, jitter: float) -> float:
    """Until the next submission. A successor cannot wait long if a job ends at `next_end`."""
    slowest = min(tunables.RETRY_SLOWEST, max(2, (next_end - now) / 10))
    return backoff(attempt, tunables.RETRY_SOONEST, slowest, jitter)


def after_query(job: Job, status: JobStatus | None, asked_at: float) -> Step | FailedStart:
    """Slurm has this view of the job; with None, it does not know the job."""
    state = job.state
    over = status is None or status.phase == "ended"
    if isinstance(state, Cancelling | Ending):
        if not over or (status and status.state == "COMPLETING"):
            return Step(state)
        lost = isinstance(state, Ending) or state.lost
        if lost and status and status.state in ("FAILED", "OUT_OF_MEMORY"):
            return Step(None, [JobFailed(job.allocation, status.state == "OUT_OF_MEMORY")])
        return Step(None)
    assert isinstance(state, Queued | Starting | Running)
    if status is None:
        return _ended(job, "Slurm no longer knows it", None, asked_at)
    requeued = status.phase == "pending" and isinstance(state, Running)
    if over or requeued or status.phase == "halted":
        return _ended(job, f"it is {status.state}", status, asked_at)
    match state, status.phase:
        case Running(), "running":
            return _follow(job.allocation, state, status, asked_at)
        case Queued(), "running":
            return Step(Starting(state.id, asked_at, status, leased=job.request is None))
        case Queued(), "pending":
            since = (state.blocked_since or asked_at) if may_never_start(status.reason) else None
            event = JobQueued(job.allocation, state.id, status.reason, status.expected_start)
            changed = status != state.status
            return Step(replace(state, status=status, blocked_since=since), [event] * changed)
        case Starting(), "running":
            return Step(replace(state, status=status, since=state.since or asked_at))
        case Starting(leased=False), "pending":
            return Step(replace(state, status=status, since=None))
    return Step(state)


def may_never_start(reason: str) -> bool:
    return any(pattern.fullmatch(reason) for pattern in (_NEVER_ANYWHERE, _NEVER_HERE, _DOUBTFUL))


def never_starts(job: Job, granted_before: bool, heard_at: float) -> JobRefusedError | None:
    """The error, if it is confirmed that a queued job would wait for ever.

    Of several partitions, Slurm shows only the last one's reason. `heard_at` is when it last did.
    """
    state = job.state
    if not (job.request and isinstance(state, Queued) and state.status and state.limits):
        return None
    if state.blocked_since is None:
        return None
    reason, limits, lasted = state.status.reason, state.limits, heard_at - state.blocked_since
    named = dict(job.request.kind.source).get("partition") or ""
    one_partition = (len(limits.partitions) or len(named.split(","))) == 1
    too_long = limits.walltime > max(limits.partitions.values(), default=math.inf)
    if too_long or _NEVER_ANYWHERE.fullmatch(reason):
        needed = 0.0
    elif one_partition and _NEVER_HERE.fullmatch(reason):
        needed = tunables.NEVER_CONFIRMED
    elif one_partition and not granted_before:
        needed = tunables.DOUBT_CONFIRMED
    else:
        return None
    if lasted < (max(needed, tunables.REFUSAL_TIMEOUT) if granted_before else needed):
        return None
    words = f"it would wait for ever, for the reason {reason}."
    if too_long:
        each = (f"{_clock(limit)} in partition {name}" for name, limit in limits.partitions.items())
        words += f" Its `walltime`, {_clock(limits.walltime)}, is over the time limit: "
        words += f"{', '.join(each)}."
    return refusal(words)


def after_progress(job: Job, progress: Progress, leased: bool, now: float) -> Step:
    """The site and the job's lease tell of its start sooner than a query does."""
    state = job.state
    if isinstance(state, Queued) and (leased or progress != "unknown"):
        state = Starting(state.id, now, state.status)
    if not isinstance(state, Starting):
        return Step(state)
    if progress != state.progress or leased > state.leased:
        state = replace(state, progress=progress, leased=state.leased or leased, describe_at=0)
        state = replace(state, since=now if progress == "abandoned" else state.since or now)
    if state.grant is None:
        return Step(state)
    grant = state.grant
    event = JobGranted(job.allocation, state.id, grant.nodes, grant.walltime, state.ends_at)
    if state.leased:
        names = frozenset(node.name for node in grant.nodes)
        return Step(Running(state.id, names, state.ends_at), [event])
    if progress == "ready" and not state.announced:
        return Step(replace(state, announced=True), [NodesReady(event)])
    return Step(state)


def after_describe(job: Job, result: Grant | str, asked_at: float, now: float) -> Step:
    """`result` is text if the job could not be described."""
    state = job.state
    if not isinstance(state, Starting):
        return Step(state)
    if isinstance(result, Grant):
        return Step(replace(state, grant=result, ends_at=asked_at + result.time_left))
    if not state.leased:  # its nodes may still be booting
        return Step(replace(state, describe_at=math.inf))
    again = now + backoff(state.failures, tunables.QUERY_SOONEST, tunables.QUERY_SLOWEST / 6)
    state = replace(state, describe_at=again, failures=state.failures + 1, trouble=one_line(result))
    return Step(state, [JobQueued(job.allocation, state.id, state.trouble)])


def after_time(
    job: Job, start_timeout: float, slurm_answers: bool, now: float
) -> Step | FailedStart:
    """Apply the timeout of the job's state."""
    match state := job.state:
        case Unanswered() if now - state.since >= tunables.UNANSWERED_TIMEOUT:
            return Step(Unsent())
        case Starting(progress="abandoned", leased=False, since=float(since)):
            if now - since >= tunables.GRACE:  # a query may tell more meanwhile
                return _ended(job, "its salloc has exited", state.status, now)
        case Starting(since=float(since)) if now - since > start_timeout:
            if not slurm_answers:  # an outage is no fault of the job's
                why = "it could not be used while Slurm did not answer"
                return released(job, now, JobEnded(job.allocation, why))
            if not state.leased:
                return FailedStart("its lease did not start in time", _nodes(state, None), True)
            error = LaunchError(f"What job {state.id} was granted cannot be read: {state.trouble}")
            return released(job, now, JobEnded(job.allocation, state.trouble, Fault(error)))
        case Cancelling() if now - state.since >= tunables.CANCEL_TIMEOUT:
            text = f"Job {state.id} could not be cancelled. Its lease has ended, so it ends itself."
            return Step(None, [Notice(text, "not cancelled")])
        case Ending() if now - state.since >= tunables.ENDING_TIMEOUT:
            return Step(None)
    return Step(state)


def after_lease_dropped(job: Job, node: str, silent: bool, now: float) -> Step:
    why = "it stopped answering" if silent else "its job was ended"
    match job.state:
        case Running():
            lost = NodeLost(NodeKey(job.allocation, node), why, with_job=not silent)
            return Step(replace(job.state, lost=not silent), [lost])
        case Cancelling() | Ending():
            return Step(job.state)
    return released(job, now, JobEnded(job.allocation, why))


def after_failed_start(
    job: Job, failure: FailedStart, output: str, in_a_row: int, advice: str, now: float
) -> Step:
    """`in_a_row` counts the partition's jobs that have failed so, this one included."""
    fault = None
    no_lease = NO_ROUTE in output or NO_PYTHON in output
    if failure.certain or no_lease or in_a_row >= tunables.LAUNCH_TRIES:
        message = f"Job {job.id} never reached the driver, and {failure.why}. {advice}"
        fault = Fault(LaunchError(f"{message}\n{output}".strip()), retryable=False)
    return released(job, now, JobEnded(job.allocation, failure.why, fault, failure.nodes))


def one_line(text: str) -> str:
    return "; ".join(line.strip() for line in text.splitlines() if line.strip())


def _ended(job: Job, why: str, status: JobStatus | None, now: float) -> Step | FailedStart:
    state = job.state
    if isinstance(state, Running):
        job = replace(job, state=replace(state, lost=True))
    elif job.request and isinstance(state, Queued | Starting):
        leased = isinstance(state, Starting) and state.leased
        if not leased and (nodes := _nodes(state, status)):
            return FailedStart(why, nodes, certain=bool(status and status.state == "FAILED"))
    return released(job, now, JobEnded(job.allocation, why))


def _nodes(state: Queued | Starting, status: JobStatus | None) -> tuple[str, ...]:
    if isinstance(state, Starting) and state.grant:
        return tuple(node.name for node in state.grant.nodes)
    return tuple(sorted(known.nodes)) if (known := status or state.status) else ()


def _follow(allocation: int, state: Running, status: JobStatus, asked_at: float) -> Step:
    gone = state.nodes - status.nodes if status.nodes else frozenset()
    why = "Slurm took it out of the job"
    events: list[Event] = [NodeLost(NodeKey(allocation, name), why) for name in sorted(gone)]
    ends_at = state.ends_at if status.time_left is None else asked_at + status.time_left
    if ends_at != state.ends_at and abs(ends_at - state.ends_at) > _SAME_END_SECONDS:
        state = replace(state, ends_at=ends_at)
        events.append(JobRetimed(allocation, ends_at))
    return Step(replace(state, nodes=state.nodes - gone) if gone else state, events)


def _clock(seconds: float) -> str:
    if math.isinf(seconds):
        return "unlimited"
    minutes = math.ceil(seconds / 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:00"
