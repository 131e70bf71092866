import pytest

from dask_slurmpool.model.jobs import phase_of
from dask_slurmpool.planning.jobs import may_never_start
from dask_slurmpool.slurm.refusals import failed_submission
from dask_slurmpool.slurm.site import Unconfirmed


@pytest.mark.parametrize(
    ("state", "phase"),
    [
        ("CONFIGURING", "pending"),
        ("RESIZING", "running"),
        ("SUSPENDED", "halted"),
        ("COMPLETING", "ended"),
        ("PREEMPTED", "ended"),
        ("A_WORD_OF_SOME_LATER_SLURM", "unknown"),
    ],
)
def test_only_a_word_that_means_so_ends_a_job(state, phase):
    assert phase_of(state) == phase


@pytest.mark.parametrize(
    "reason", ["PartitionTimeLimit", "QOSMaxWallDurationPerJobLimit", "DependencyNeverSatisfied"]
)
def test_a_limit_on_the_job_itself_never_lifts(reason):
    assert may_never_start(reason)


@pytest.mark.parametrize(
    "reason", ["", "Resources", "Priority", "QOSMaxJobsPerUserLimit", "QOSMaxCpuPerUserLimit"]
)
def test_a_wait_for_other_jobs_may_end(reason):
    assert not may_never_start(reason)


@pytest.mark.parametrize(
    ("words", "prognosis"),
    [
        ("Unable to contact slurm controller (connect failure)", "transient"),
        ("sbatch: error: AssocMaxSubmitJobLimit", "transient"),
        ("sbatch: error: QOSMaxSubmitJobPerUserLimit", "transient"),
        ("sbatch: error: MaxSubmitJobsPerAccount", "transient"),
        ("Slurm temporarily unable to accept job, sleeping and retrying", "transient"),
        ("Invalid authentication credential", "transient"),
        ("fork: Cannot allocate memory", "transient"),
        ("Your project is over its quota. Free some space and try again.", "try again"),
        ("Job violates accounting/QOS policy", "unknown"),
        ("", "unknown"),
        ("sbatch: error: invalid partition specified: x", "terminal"),
        ("sbatch: error: QOSMaxWallDurationPerJobLimit", "terminal"),
        ("sbatch: error: Invalid --mem specification", "terminal"),
        ("Memory specification can not be satisfied", "terminal"),
    ],
)
def test_a_failed_submission_is_terminal_only_if_it_is_known_to_be(words, prognosis):
    found = failed_submission(words)
    assert found.prognosis == prognosis
    assert words in str(found)


def test_a_submission_that_timed_out_may_have_made_a_job():
    assert isinstance(failed_submission("Socket timed out on send/recv operation"), Unconfirmed)
