"""Sites: the ways to reach Slurm. `site.py` is the interface that they share."""
