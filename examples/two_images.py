"""Two kinds of worker, each in its own image, share a node.

Run this where Slurm's commands are, beside `etl.sif` and `analysis.sif`, which
`dask-slurmpool image` can build. Add your `queue` and `account` if the site needs them.
"""

from dask_slurmpool import SlurmCluster, WorkerKind


def divisors(number):
    return [factor for factor in range(1, number) if number % factor == 0]


def perfect(divisors_by_number):
    return [number for number, found in divisors_by_number.items() if sum(found) == number]


kinds = {
    "etl": WorkerKind(cores=2, memory="4GiB", image="etl.sif"),
    "analysis": WorkerKind(cores=4, memory="8GiB", image="analysis.sif"),
}
with SlurmCluster(kinds=kinds, walltime="10:00") as cluster, cluster.get_client() as client:
    cluster.scale(2, kind="etl")
    cluster.scale(1, kind="analysis")
    numbers = range(1, 500)
    with cluster.on("etl"):
        found = dict(zip(numbers, client.map(divisors, numbers), strict=True))
    with cluster.on("analysis"):
        print("Perfect numbers:", client.submit(perfect, found).result())
    print(cluster.ledger)
