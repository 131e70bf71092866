import pytest

from dask_slurmpool import JobRefusedError
from dask_slurmpool.model.jobs import never_starts, phase_of
from dask_slurmpool.slurm.refusals import failed_submission
from dask_slurmpool.slurm.site import Unavailable, Unconfirmed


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
    assert never_starts(reason)


@pytest.mark.parametrize(
    "reason", ["", "Resources", "Priority", "QOSMaxJobsPerUserLimit", "QOSMaxCpuPerUserLimit"]
)
def test_a_wait_for_other_jobs_may_end(reason):
    assert not never_starts(reason)


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("sbatch: error: Socket timed out on send/recv operation", Unconfirmed),
        ("Unable to contact slurm controller (connect failure)", Unavailable),
        ("sbatch: error: AssocMaxSubmitJobLimit", Unavailable),
        ("sbatch: error: QOSMaxSubmitJobPerUserLimit", Unavailable),
        ("sbatch: error: invalid partition specified: x", JobRefusedError),
        ("Memory specification can not be satisfied", JobRefusedError),
    ],
)
def test_a_failed_submission_is_final_only_if_slurm_objects_to_the_job(words, error):
    found = failed_submission(words)
    assert type(found) is error
    assert words in str(found)
