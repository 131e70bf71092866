"""Give workers that have a thread free their share of their kind's backlog.

Tasks that name a resource are all handed out at once, to the workers there are then. Dask's work
stealing judges who is overloaded across the whole cluster, so it leaves a late worker idle while
another kind is busier.
"""

import itertools
from collections.abc import Callable, Collection
from typing import Any

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

_MOVES_AT_ONCE = 200
# Moving a task costs about this much, so a shorter backlog is left where it is.
_WORTH_MOVING_SECONDS = 0.1

Asked = set[tuple[TaskState, WorkerState]]


def steal_within_kind(
    scheduler: Scheduler,
    workers: Collection[WorkerState],
    asked: Asked,
    is_ending: Callable[[WorkerState], bool],
) -> None:
    """`asked` remembers requests: a task that stayed where it was had started, as the scheduler
    learns only from the next heartbeat.
    """
    asked -= {(task, victim) for task, victim in asked if task.processing_on is not victim}
    stealing: Any = scheduler.extensions.get("stealing")
    if stealing is None:
        return

    def backlog(worker: WorkerState) -> int:
        given = len(worker.processing) + stealing.in_flight_tasks.get(worker, 0)
        return int(given - len(worker.long_running) - worker.nthreads)

    victims = [w for w in workers if len(w.processing) > w.nthreads and backlog(w) > 0]
    if not victims:
        return
    thieves = [
        w for w in workers if w.status == Status.running and backlog(w) < 0 and not is_ending(w)
    ]
    fair = sum(map(backlog, victims)) // (len(victims) + len(thieves))
    moves = _MOVES_AT_ONCE
    for victim in sorted(victims, key=backlog, reverse=True):
        wait = victim.occupancy / victim.nthreads
        if not thieves or not moves:
            return
        if wait < _WORTH_MOVING_SECONDS:
            continue
        candidates = itertools.islice(victim.processing, moves + victim.nthreads)
        # Those that it would start last are the least likely to have started.
        for task in sorted(candidates, key=lambda task: task.priority or (), reverse=True):
            thief = min(thieves[:_MOVES_AT_ONCE], key=backlog, default=None)
            if thief is None or backlog(victim) <= max(0, backlog(thief)) or not moves:
                break
            movable = _movable(task, victim) and task not in stealing.in_flight
            if (
                movable
                and (task, victim) not in asked
                and scheduler.get_comm_cost(task, thief) < wait
            ):
                stealing.move_task_request(task, victim, thief)
                asked.add((task, victim))
                moves -= 1
                if backlog(thief) >= fair:
                    thieves.remove(thief)


def _movable(task: TaskState, victim: WorkerState) -> bool:
    if task in victim.executing or task.actor or task.worker_restrictions or task.host_restrictions:
        return False
    # Where a task could run anywhere and has inputs, Dask's judgement is the better one.
    return bool(task.resource_restrictions) or not task.dependencies
