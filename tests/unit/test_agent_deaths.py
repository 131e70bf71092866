"""The trials that find the task that kills agents."""

import itertools
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from dask_slurmpool.planning.blame import Suspect, after_death, next_trial


@given(st.integers(1, 200), st.data())
def test_the_one_guilty_task_and_no_other_is_found_in_few_deaths(tasks, data):
    killer, places = (
        data.draw(st.integers(0, tasks - 1)),
        {task: task // 16 for task in range(tasks)},
    )
    suspects, guilty, trials, deaths = {}, [], itertools.count(1), 0
    while not guilty:
        passed = 0
        while suspects.get(killer, Suspect()).held:
            trial = next_trial({key: its for key, its in suspects.items() if its.held}, passed)
            number, passed = next(trials), passed + len(trial)
            suspects |= {key: replace(suspects[key], trial=number) for key in trial}
        there = {key: at for key, at in places.items() if not suspects.get(key, Suspect()).held}
        updated, guilty = after_death(suspects, there, allowed=3)
        suspects, deaths = suspects | updated, deaths + 1
    assert (guilty, deaths) == ([killer], 4)


def test_tasks_that_only_kill_together_do_not_go_on_for_ever():
    suspects, results = {}, []
    for _ in range(13):
        updated, guilty = after_death(suspects, {"a": 0, "b": 0}, allowed=3)
        suspects = {key: suspect.cleared() for key, suspect in updated.items()}
        results.append(guilty)
    assert results == [[]] * 12 + [["a", "b"]]
