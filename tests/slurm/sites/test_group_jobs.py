"""Tasks see the job that the user described: its size, variables, ranks and output files."""

import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from support import eventually, live_jobs, sh

from dask_slurmpool import WorkerKind
from dask_slurmpool.settings.sbatch_options import BY_LETTER, OPTIONS, by_name

MPI_PROGRAM = r"""
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    cpu_set_t mask;
    sched_getaffinity(0, sizeof mask, &mask);
    printf("[%d, %d, %d, [", rank, size, sum);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &mask)) printf(seen++ ? ", %d" : "%d", cpu);
    printf("]]\n");
    return MPI_Finalize();
}
"""
JOB_VARIABLES = """
    NTASKS NPROCS TASKS_PER_NODE CPUS_PER_TASK CPUS_ON_NODE JOB_CPUS_PER_NODE MEM_PER_NODE
    MEM_PER_CPU JOB_NUM_NODES NNODES JOB_NODELIST NODELIST JOB_NAME JOB_PARTITION JOB_ACCOUNT
    SUBMIT_DIR PROCID LOCALID NODEID GPUS_ON_NODE HINT DISTRIBUTION STEP_ID
    STEP_NUM_TASKS CPU_BIND MPI_TYPE EXPORT_ENV
"""


def shell(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=40)
    assert done.returncode == 0, done.stderr
    return sorted(done.stdout.splitlines())


def started(make, *directives, workers=1, **arguments):
    cluster, client = make(job_extra_directives=directives, **arguments)
    cluster.scale(workers)
    cluster.wait_for_workers(workers, timeout=60)
    return cluster, client


def test_every_option_of_this_sbatch_is_in_the_table():
    listed = re.findall(r"^ +(?:-(\w),? +)?--([\w-]+)", sh("sbatch", "--help"), re.MULTILINE)
    assert len(listed) > 70
    assert [name for _, name in listed if name not in OPTIONS] == []
    assert [(s, name) for s, name in listed if s and BY_LETTER.get(s) != OPTIONS[name]] == []
    # Newer versions also list those that --help leaves out, with "=" where they take a value.
    hidden = subprocess.run(["sbatch", "--autocomplete=--"], capture_output=True, text=True)
    for name, equals in re.findall(r"^--([\w-]+)(=?)", hidden.stdout, re.MULTILINE):
        assert by_name(name), name
        assert by_name(name).argument != ("none" if equals else "required"), name


@pytest.mark.parametrize("launcher", ["ssh", "srun"])
def test_srun_and_mpirun_start_the_groups_ranks_on_the_groups_cpus(make, folder, launcher):
    (folder / "ranks.c").write_text(MPI_PROGRAM)
    sh("mpicc", "-o", folder / "ranks", folder / "ranks.c")
    # The nodes only claim to have 16 CPUs. Workers are pinned in a job that has the real number.
    real = len(os.sched_getaffinity(0))
    if not 2 <= real <= 16:
        pytest.skip("needs 2 to 16 real CPUs")
    job = sh("sbatch", "--parsable", f"-c{real}", "--mem=4G", "-o/dev/null", "--wrap=sleep 300")
    try:
        eventually(lambda: live_jobs()[0].state == "RUNNING")
        own = {"job_id": job, "launcher": launcher, "memory": "512MiB"}
        cluster, client = started(make, "--ntasks=3 --overcommit", workers=2, **own)
        cpus = client.run(lambda: sorted(os.sched_getaffinity(0)))
        assert len({tuple(mask) for mask in cpus.values()}) == 2
        address = max(cpus, key=cpus.get)
        for command in ("srun --mpi=pmix", "mpirun"):
            lines = client.submit(shell, f"{command} {folder}/ranks", workers=address).result(60)
            assert list(map(json.loads, lines)) == [[n, 3, 3, cpus[address]] for n in range(3)]
        cluster.close()

        # With a CPU for each rank, each rank has its own; and a worker's ranks have its group's.
        cluster, client = started(make, "-n 2 -c 1", workers=2, cores=2, processes=2, **own)
        [group] = {tuple(mask) for mask in client.run(os.sched_getaffinity, 0).values()}
        lines = client.submit(shell, f"srun --mpi=pmix {folder}/ranks").result(60)
        assert [json.loads(line)[3] for line in lines] == [[cpu] for cpu in sorted(group)]
        cluster.close()
    finally:
        sh("scancel", job)


@pytest.mark.parametrize("launcher", ["ssh", "srun"])
def test_tasks_and_the_prologue_see_the_variables_that_sbatch_sets(
    make, folder, monkeypatch, launcher
):
    monkeypatch.chdir(folder)
    options = "-J mine -p gpu -A proj -w node03 -n 2 -c 3 --gpus-per-task=1 -m block:block"
    options += " --hint=nomultithread --mem-per-cpu=300"
    sh("sbatch", *options.split(), "--output=env", "--wrap=env; echo END")
    eventually(lambda: (folder / "env").exists() and "END\n" in (folder / "env").read_text())
    theirs = dict(line.partition("=")[::2] for line in (folder / "env").read_text().splitlines())
    prologue = ["export SEEN=$SLURM_CPUS_PER_TASK"] if launcher == "srun" else []
    cluster, client = started(make, options, launcher=launcher, job_script_prologue=prologue)

    ours = client.submit(lambda: dict(os.environ)).result()
    names = [f"SLURM_{name}" for name in JOB_VARIABLES.split()]
    assert {name: ours.get(name) for name in names} == {name: theirs.get(name) for name in names}
    assert ours.get("SEEN") == ("3" if prologue else None)
    assert cluster.ledger.workers[0].size == (6, 1800 * 2**20, 2)
    ranks = "srun sh -c 'echo $SLURM_PROCID $SLURM_CPUS_PER_TASK $CUDA_VISIBLE_DEVICES'"
    assert client.submit(shell, ranks).result(60) == ["0 3 0", "1 3 1"]
    # A step's own sizes keep it on the group's devices, and the program's words stay as they are.
    own = "srun --exclusive -n 3 -c 2 --gpus-per-task 2 --gres=gpu:1 --mem-per-cpu=100"
    ranks = f"{own} sh -c 'echo $CUDA_VISIBLE_DEVICES \"$@\"' - --exclusive 'a  b'"
    assert client.submit(shell, ranks).result(60) == ["0,1 --exclusive a  b"] * 3


def test_part_of_a_group_starts_all_its_ranks(make):
    size = {"cores": 4, "processes": 4, "memory": "4GiB"}
    _, client = started(make, "--ntasks=3", exclusive=False, launcher="srun", **size)
    assert client.submit(shell, "srun sh -c 'echo $SLURM_PROCID'").result(60) == ["0", "1", "2"]


@pytest.mark.long
def test_ranks_stay_on_their_workers_node_and_a_job_that_a_task_submits_is_left_alone(make, folder):
    _, client = started(
        make, "-n 2", workers=2, cores=8, processes=1, nodes_per_allocation=2, exclusive=True
    )
    # Slurm may confine a step to its CPUs, so it must have all that could be the group's.
    step = "srun -n 1 --exact sh -c 'scontrol show step $SLURM_JOB_ID.$SLURM_STEP_ID'"
    assert "CPUs=16" in " ".join(client.submit(shell, step).result(60))
    hosts = client.run(shell, "hostname; srun hostname").values()
    assert [len(set(lines)) for lines in hosts] == [1, 1]
    assert len({lines[0] for lines in hosts}) == 2
    client.submit(shell, f"sbatch -n1 -c1 -o {folder}/out --wrap='srun echo apart'").result(60)
    eventually(lambda: (folder / "out").exists() and (folder / "out").read_text() == "apart\n")


def speak(text):
    print(f"{text} out")
    print(f"{text} err", file=sys.stderr)
    return str(Path.cwd())


def test_output_goes_where_sbatch_would_put_it(make, folder, monkeypatch):
    monkeypatch.chdir(folder)
    work = folder / "a $(b)"
    work.mkdir()
    options = ["--job-name=mine", f"--chdir={work.name}", "--nodelist=node01"]
    pattern = "%x-%5j-%A-%a-%N-%n-%2t-%s-%u-%%-%q"
    other = sh("sbatch", "--parsable", *options, f"--output={pattern}", "--wrap=true")
    [theirs] = eventually(lambda: list(work.iterdir()))
    eventually(lambda: not live_jobs())
    (work / "errors").write_text("stale\n")

    lines = [f"'{option}'" for option in options]
    _, client = started(make, *lines, f"-o {pattern} -e errors", workers=2, cores=2, processes=2)
    for number, address in enumerate(client.scheduler_info()["workers"]):
        assert client.submit(speak, number, workers=address).result() == str(work)
    job = live_jobs()[0].id
    name = theirs.name.replace(f"{other:0>5}-{other}", f"{job:0>5}-{job}")
    eventually(lambda: (work / name).read_text() == "0 out\n1 out\n")
    eventually(lambda: {"0 err", "1 err"} <= set((work / "errors").read_text().splitlines()))
    assert "stale" not in (work / "errors").read_text()


def test_export_and_propagate_hold_back_the_drivers_state(make, folder, monkeypatch):
    for name in ("NAMED", "UNNAMED"):
        monkeypatch.setenv(name, "1")
    (log := folder / "log").write_text("earlier\n")
    before = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (raised := 123 * 2**20, before[1]))
    try:
        _, client = started(
            make,
            f"--export='NAMED,GIVEN=a $b' --propagate=NOFILE -o {log} --open-mode=append",
            job_script_prologue=['export COPY="$GIVEN"'],
        )
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, before)
    seen = client.gather(client.map(os.getenv, ["NAMED", "UNNAMED", "COPY"]))
    assert seen == ["1", None, "a $b"]
    assert client.submit(resource.getrlimit, resource.RLIMIT_STACK).result()[0] != raised
    client.submit(speak, "new").result()
    eventually(lambda: {"earlier", "new out", "new err"} <= set(log.read_text().splitlines()))


@pytest.mark.parametrize(
    ("arguments", "booked"),
    [
        ({"job_extra_directives": ["-c 6"]}, (6, 2**30, 0)),
        ({"cores": 6, "memory": "3GiB", "job_extra_directives": "--gres=gpu:1"}, (6, 3 * 2**30, 1)),
        ({"cores": 2, "processes": 2, "job_cpu": 3}, (3, 2**30, 0)),
        ({"processes": 3, "memory": "3GiB"}, (1, 3 * 2**30, 0)),
        (
            {"cores": 3, "memory": "21GB", "worker_extra_args": ["--memory-limit=18GB"]},
            (3, 21 * 10**9, 0),
        ),
    ],
    ids=["-c 6", "one GPU", "job_cpu", "one core", "--memory-limit"],
)
def test_a_groups_workers_share_what_its_job_would_have_had(make, arguments, booked):
    cluster, client = make(**arguments)
    cluster.scale(jobs=1)
    eventually(lambda: {worker.state for worker in cluster.ledger.workers} == {"running"}, 60)
    [node] = cluster.ledger.nodes
    assert (node.booked, sh("squeue", "-h", "-tR", "-o%C")) == (booked, str(booked[0]))
    assert set(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == {"0" if booked[2] else ""}
    if "worker_extra_args" in arguments:
        limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit)
        assert list(limits.values()) == [18 * 10**9] * 3


def test_two_workers_of_half_a_gpu_share_a_device(make):
    cluster, client = make(kinds={"half": WorkerKind(cores=1, memory="512MiB", gpus=0.5)})
    cluster.scale(4)
    cluster.wait_for_workers(4, timeout=60)
    assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["0", "0", "1", "1"]
    assert len(cluster.ledger.nodes) == 1
    ranks = client.run(shell, "echo $CUDA_VISIBLE_DEVICES; srun -G 1 printenv CUDA_VISIBLE_DEVICES")
    assert sorted(ranks.values()) == [["0", "0"]] * 2 + [["1", "1"]] * 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"gpus": 0.5}, "false true"),
        ({"gpus": 0.5, "env": {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}}, "true true"),
        ({"gpus": 1}, ""),
    ],
)
def test_jax_and_tensorflow_do_not_reserve_a_shared_gpus_memory(make, settings, expected):
    _, client = make(kinds={"gpu": WorkerKind(cores=1, memory="512MiB", **settings)}, n_workers=1)
    command = "echo $XLA_PYTHON_CLIENT_PREALLOCATE $TF_FORCE_GPU_ALLOW_GROWTH"
    assert client.submit(shell, command).result() == [expected]
