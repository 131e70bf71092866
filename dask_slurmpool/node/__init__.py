"""The code that runs on a node. It is sent there as text, so it imports nothing outside `node`.

lease       holds a connection to the driver, outside any container, and returns when that ends
boot        the first Python in the container: sets the environment, then loads the modules below
protocol    the messages between the driver and the agent
finder      finds modules with few calls to a slow file system
warm        imports modules once, before any worker is forked
preload     fills caches once, for the same reason
entropy     reseeds random number generators after a fork
tls         the socket under TLS connections, which need not encrypt within a host
keys        TLS keys and contexts
hardware    maps booked positions to CPUs and GPUs
job         the variables, srun and output files of the job that the user described
network     checks network interfaces
forking     the agent's single-threaded fork server
agent       the agent's main process: handles the driver's messages, with a supervisor per worker
reporting   sends messages and workers' output to the driver
supervisor  keeps one worker running
process     a forked worker, as its Nanny sees it
usage       measures a worker together with its descendants
memory      keeps a worker within its memory, and borrows more for it
pressure    the same from within the worker
outdated    tells whether imported modules have been edited
worker      the code that runs inside a forked worker

These two reach each worker from the scheduler, pickled:

parking     the files of parked results
plugin      writes and loads them, and refuses tasks that the walltime would cut off
"""
