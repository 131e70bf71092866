"""Every row, by the name that the command line takes."""

from . import adapting, running, starting, width

ROWS = {
    "start": starting.START,
    "sif": starting.SIF,
    "one": starting.ONE,
    "pipeline": adapting.PIPELINE,
    "bursts": adapting.BURSTS,
    "empty": adapting.EMPTY,
    "idle": running.IDLE,
    "throughput": running.THROUGHPUT,
    "width": width.WIDTH,
}
