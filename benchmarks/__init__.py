"""The pool beside dask-jobqueue, on the Docker Slurm: `python -m benchmarks --help`."""
