"""Every row, by the name that the command line takes."""

from . import (
    adapting,
    lasting,
    moving,
    parking,
    pipelines,
    running,
    sharing,
    sizing,
    starting,
    width,
)

ROWS = {
    "science": starting.SCIENCE,
    "unused": starting.UNUSED,
    "start": starting.START,
    "sif": starting.SIF,
    "close": starting.CLOSE,
    "one": starting.ONE,
    "pipeline": pipelines.PIPELINE,
    "stream": pipelines.STREAM,
    "bursts": adapting.BURSTS,
    "billed": sharing.BILLED,
    "half-held": sharing.HALF_HELD,
    "busy": sharing.BUSY,
    "memory": sizing.MEMORY,
    "memory-sub": sizing.IN_SUBPROCESSES,
    "idle": running.IDLE,
    "throughput": running.THROUGHPUT,
    "transfer": moving.TRANSFER,
    "exchange": moving.EXCHANGE,
    "park": parking.LARGE,
    "park-small": parking.SMALL,
    "width": width.WIDTH,
    "restart": lasting.RESTART,
}
