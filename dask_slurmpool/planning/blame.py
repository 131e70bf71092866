"""Find the task that kills agents, or runs whole jobs out of memory.

Nothing survives to say which task it was, so every task that the lost workers had been given is a
suspect. After two deaths, suspects are held back, and let go a few at a time, in trials. A task is
guilty if there is another death while it is the only one in the latest trial.
"""

import heapq
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

# A trial has passed when it has lasted this many times as long as the last death took, and this
# many seconds more.
_TRIAL_FACTOR, _TRIAL_SECONDS = 1.5, 1.0
# Dask's default `allowed-failures`. With fewer deaths, suspects cannot be told apart.
_LEAST_ALLOWED = 3

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Suspect:
    """What is known against one task."""

    deaths: int = 0  # since it last finished, or another task was found guilty
    all_deaths: int = 0
    failed_trials: int = 0
    place: int = 0  # in its worker's order of tasks, at the last death
    trial: int = 0  # the number of the trial that let it go; 0 if none has

    @property
    def held(self) -> bool:
        return self.deaths >= 2 and not self.trial

    def cleared(self) -> "Suspect":
        return Suspect(all_deaths=self.all_deaths)


def after_death(
    known: Mapping[K, Suspect], places: Mapping[K, int], allowed: int
) -> tuple[dict[K, Suspect], list[K]]:
    """What is now known against the tasks in `places`, which were there, and the guilty ones."""
    allowed = max(allowed, _LEAST_ALLOWED)
    before = {key: known.get(key, Suspect()) for key in places}
    latest = max((suspect.trial for suspect in before.values()), default=0)
    on_trial = {key for key, suspect in before.items() if latest and suspect.trial == latest}
    after = {
        key: Suspect(
            s.deaths + 1, s.all_deaths + 1, s.failed_trials + (key in on_trial), places[key]
        )
        for key, s in before.items()
    }
    if len(on_trial) == 1 and after[key := on_trial.pop()].deaths > allowed:
        return after, [key]
    # Tasks that are harmless alone may run a job out of memory together, for ever.
    return after, [key for key, suspect in after.items() if suspect.all_deaths > 4 * allowed]


def next_trial(held: Mapping[K, Suspect], passed: int) -> list[K]:
    """The likeliest go first. Trials grow with the number of tasks that have `passed`."""

    def likeliest(key: K) -> tuple[int, int, int]:
        return -held[key].failed_trials, -held[key].deaths, held[key].place

    chosen = heapq.nsmallest(1 + passed // 4, held, key=likeliest)
    return chosen[:1] if chosen and held[chosen[0]].failed_trials else chosen


def trial_length(time_to_death: float) -> float:
    return _TRIAL_FACTOR * time_to_death + _TRIAL_SECONDS
