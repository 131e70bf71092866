"""The trials that find the tasks that kill agents."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from dask_slurmpool.planning.blame import Suspect, after_death, next_trial


@given(st.integers(1, 120), st.data())
def test_every_task_that_kills_is_found_in_few_deaths_and_no_other(number, data):
    killers = data.draw(st.sets(st.integers(0, number - 1), min_size=1, max_size=8))
    tasks, suspects, found, deaths = set(range(number)), {}, set(), 0

    def running():
        return {task for task in tasks - found if not suspects.get(task, Suspect()).held}

    while killers - found:
        trial, passed = [], 0
        while not killers & running():
            suspects |= {task: suspects[task].passed() for task in trial}
            held = {task: its for task, its in suspects.items() if its.held and task not in found}
            trial, passed = next_trial(held, passed + len(trial)), passed + len(trial)
            suspects |= {task: replace(suspects[task], let_go=True) for task in trial}
        places = {task: task // 16 for task in running()}
        suspects, guilty = after_death(suspects, places, trial, allowed=3)
        found, deaths = found | set(guilty), deaths + 1
    assert (found, deaths) == (killers, 3 * len(killers) + 1)


def test_one_death_during_a_trial_proves_nothing():
    suspects = {"innocent": Suspect(deaths=9, let_go=True)}
    assert after_death(suspects, {"innocent": 0, "new": 0}, ["innocent"], allowed=3)[1] == []


def test_tasks_that_only_kill_together_do_not_go_on_for_ever():
    suspects, results = {}, []
    for _ in range(14):
        updated, guilty = after_death(suspects, {"a": 0, "b": 0}, [], allowed=3)
        suspects = {key: suspect.finished() for key, suspect in updated.items()}
        results.append(guilty)
    assert results == [[]] * 13 + [["a", "b"]]
