"""The scheduler, the recovery loop, jobs and leases. Others use it through `server.py`."""
