"""Find the task that kills agents or whole jobs, as by running them out of memory.

Nothing survives to say which task it was, so every task that the lost workers had been given is a
suspect. After two deaths, suspects are held back. Once other tasks have run for a while with no
death, suspects are let go a few at a time, in trials. A task is guilty if there is a death in two
of its trials in a row, and it was alone in the second.
"""

import heapq
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

# A trial has passed when it has lasted this many times as long as a death took, and this many
# seconds more.
_TRIAL_FACTOR, _TRIAL_SECONDS = 1.5, 1.0
# Dask's default `allowed-failures`. With fewer deaths, suspects cannot be told apart.
_LEAST_ALLOWED = 3

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Suspect:
    """What is known against one task."""

    deaths: int = 0  # since it last finished
    failed_trials: int = 0  # in a row
    place: int = 0  # in its worker's order of tasks, at the last death
    let_go: bool = False  # by a trial, since the last death
    repeats: int = 0  # deaths at which every task had been seen at one before

    @property
    def held(self) -> bool:
        return self.deaths >= 2 and not self.let_go

    def finished(self) -> "Suspect":
        return Suspect(repeats=self.repeats)

    def passed(self) -> "Suspect":
        return replace(self, failed_trials=0)


def after_death(
    known: Mapping[K, Suspect], places: Mapping[K, int], trial: Collection[K], allowed: int
) -> tuple[dict[K, Suspect], list[K]]:
    """What is now known against each task, and the guilty ones.

    The tasks in `places` were there. Those in `trial` were on trial at the time.
    """
    allowed, repeat = max(allowed, _LEAST_ALLOWED), places.keys() <= known.keys()
    after = dict(known)
    for key, place in places.items():
        before = known.get(key, Suspect())
        failed_trials = before.failed_trials + (key in trial)
        after[key] = Suspect(
            before.deaths + 1, failed_trials, place, False, before.repeats + repeat
        )
    alone = [key for key in trial if key in places and len(trial) == 1]
    guilty = [key for key in alone if after[key].failed_trials >= 2 and after[key].deaths > allowed]
    # Tasks that are harmless alone may run a job out of memory together, for ever.
    guilty = guilty or [key for key in places if after[key].repeats > 4 * allowed]
    if guilty:  # which explains it, so the others go free until the next death
        after = {key: Suspect(min(1, its.deaths)) for key, its in after.items()} | {
            key: after[key] for key in guilty
        }
    return after, guilty


def next_trial(held: Mapping[K, Suspect], passed: int) -> list[K]:
    """The likeliest go first. Trials grow with the number of tasks that have `passed`."""

    def likeliest(key: K) -> tuple[int, int, int]:
        return -held[key].failed_trials, -held[key].deaths, held[key].place

    chosen = heapq.nsmallest(1 + passed // 4, held, key=likeliest)
    return chosen[:1] if chosen and held[chosen[0]].failed_trials else chosen


def trial_length(time_to_death: float) -> float:
    return _TRIAL_FACTOR * time_to_death + _TRIAL_SECONDS


def calm_length(trial: float) -> float:
    """How long tasks that are no suspects must run with no death, before a trial can mean much."""
    return min(4 * trial, trial + 30)
