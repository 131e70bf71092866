"""Every number that shapes the pool's behaviour and is not a setting. Times are in seconds."""

# Kept back from each node for the agents, the leases and Slurm's step daemons.
OWN_MEMORY = 256 * 2**20

# Limits, far above real use, past which a request is taken for a mistake.
MOST_WORKERS = 200_000
MOST_KINDS = 100
MOST_NODES = 20_000
# Where an `adapt()` with no bound stops.
UNBOUNDED_NODES = 8

# Open files in the driver. A worker has two connections, and two more during a broadcast or while
# its successor starts. A node has leases, pipes and a login.
FILES_PER_WORKER = 4
FILES_PER_NODE = 12
OWN_FILES = 50
# Threads that a salloc and its srun count against the user's limit on processes, and the part of
# that limit which all of them may take.
SALLOC_THREADS = 8
SALLOCS_SHARE = 0.25

# The loop looks at everything this often, even if nothing woke it.
TICK = 0.5
# The ledger is compared with the scheduler's workers and with the pool's jobs this often.
COMPARE_EVERY = 5.0
# The pool closes if unexpected errors spoil every round for this long.
BROKEN_TIMEOUT = 60.0
# How long our code may hold the scheduler's event loop before it lets others run.
TIME_SLICE = 0.01
# A wait fails only once it has looked endless for this long: another thread may be about to scale.
GRACE = 2.0
# A wait that is this long gets its reason told.
LONG_WAIT = 15.0

# Slurm is asked this soon after a change, then half as often each time, down to the slowest.
QUERY_SOONEST = 0.5
QUERY_SLOWEST = 60.0
# While tasks run it is asked at least this often: only a query tells of a suspended job.
QUERY_WHILE_BUSY = 30.0
# The same for a submission that failed.
RETRY_SOONEST = 1.0
RETRY_SLOWEST = 60.0
# Tries of a first request that fails for an unknown reason, or that a filter says to try again.
UNKNOWN_TRIES = 3
TRY_AGAIN_TRIES = 6
# A request that has been granted before fails only if Slurm gives a terminal reason for this long:
# while its database is away, for one, every account is invalid.
REFUSAL_TIMEOUT = 60.0
# A queued job fails once a reason that never lifts has been shown for this long; or, if the reason
# is one that can lift, for longer than Slurm's scheduler takes to look at every job again.
NEVER_CONFIRMED = 2.0
DOUBT_CONFIRMED = 70.0
# One partition's jobs in Slurm's queue at once. Each may have a salloc process on the login node.
MOST_QUEUED = 64
# A Slurm command that takes longer has failed.
COMMAND_TIMEOUT = 60.0
# The same for one call to a site, which may run several commands.
CALL_TIMEOUT = 5 * COMMAND_TIMEOUT
# Jobs that are described at once.
MOST_DESCRIBED = 4
# How long a job may stay in these states. After a cancellation that never worked, the job's lease
# ends it, and a later query finds it if that has failed too.
UNANSWERED_TIMEOUT = 60.0
CANCEL_TIMEOUT = 600.0
ENDING_TIMEOUT = 60.0
PULL_TIMEOUT = 4 * 3600.0
SSH_CONNECT_TIMEOUT = 15.0
# The kernel probes each lease this often. A node that misses two probes is silent, and one that
# stays so while others answer is lost. Nodes get a while to answer after the server's host was cut
# off.
PROBE_EVERY = 3
SILENT_AFTER = 8.0
NODE_SILENCE = 29.0
RECONNECT_GRACE = 10.0
# TCP sends unanswered data again up to this long after the network is back.
RETRANSMIT_DELAY = 120.0
# What may end by itself before a job is cancelled gets this long to.
TIDY_END = 0.3
# Agents get this long. Slurm takes two seconds more over a job that has processes left.
AGENTS_END = 1.0
# `close` waits this long for Slurm and the nodes; the leases do what is left.
CLOSE_TIMEOUT = 8.0

# Launches tried on one node before it is avoided, and the pause after the first.
LAUNCH_TRIES = 3
LAUNCH_PAUSE = 0.5
# The pause after one that failed because Slurm could not be reached.
OUTAGE_PAUSE = 5.0
# A kind has failed when more nodes than this, and more than run it well, are avoided.
BAD_NODES = 2
AVOID_FOR = 1800.0
# A kind that has run before pauses instead, for twice as long each time, and fails after this many
# pauses with no worker in between.
FIRST_PAUSE = 10.0
MOST_PAUSES = 10
# A worker that takes longer to stop has a stuck agent.
STOP_TIMEOUT = 60.0
# A worker whose drain raises this often is stopped without one.
DRAIN_TRIES = 3
# An agent's end is taken for a crash if its job is still there this much later, and Slurm has
# either said so or not answered for the longer time.
CRASH_CONFIRMED = 1.0
CRASH_UNCONFIRMED = 10.0
# A task that the walltime cuts off this often will never finish.
CUT_OFFS = 3
# Work fails once it has been lost this often with no net progress in between. Walltimes and other
# ends of allocations both count towards it, each in proportion.
LOST_AT_WALLTIME = 3
LOST_OTHERWISE = 10

# With exclusive="auto", workers must book this part of a node's cores for the whole node to be
# asked for. An allocation that stays less full for this long is replaced by a smaller one, unless
# its workers are adaptive and their tasks may take longer than that.
WHOLE_NODE_SHARE = 0.75
OVERSIZED_FOR = 15.0
# No part is asked for until the targets have stood this long: calls of `scale` often come together.
TARGETS_SETTLE = 0.05
# A queued request is split after this long if no room is free, since a node may be about to be; and
# after the longer time, one pass of Slurm's backfill, if room for it is free and it still waits.
SPLIT_IF_FULL = 3.0
SPLIT_IF_PASSED_OVER = 35.0
# Vacancies are read again this often while a request waits, and hold for this long after a split.
VACANCIES_EVERY = 30.0
VACANCIES_HOLD = 10.0
# After a large request was refused, small ones are made for this long.
SMALL_FOR = 1800.0
# An adaptive pool keeps an empty allocation this long by default. Where nodes are shared, that is
# also at most this part of the time that the allocation was in use.
IDLE_TIMEOUT = 60.0
IDLE_SHARE = 0.1
# Until a task has been timed, Dask takes it to last this long.
UNKNOWN_TASK = 0.5
# Stands in for a node's memory until an agent has measured it.
UNKNOWN_MEMORY = 2**50

# Room that draining workers will leave is waited for this long, before a node is asked for.
QUICK_DRAIN = 2.0
# What the scheduler spends on one task. It cannot feed more threads than a task's length
# divided by this, so more would be paid for and idle.
SCHEDULER_COST = 0.0005
# Adaptive shrinking leaves this many times the memory that held data needs, as Dask's does.
MEMORY_HEADROOM = 2

# Near the walltime, a task is expected to take this many times as long as the longest of the last
# few of its function. In the first part of an allocation's life, any task is tried.
TASK_SLACK = 1.25
TASKS_COMPARED = 20
FRESH_SHARE = 0.1
# A drain starts early enough to park the data this many times over.
PARKING_SLACK = 2
# Bytes a second that one node parks, until that has been measured.
UNKNOWN_SPEED = 100e6
# Parking a result takes as long as this many more bytes would.
RESULT_OVERHEAD = 4096
# An adaptive kind that only holds data parks it after this long at the soonest.
PARK_AFTER = 600.0
# Parking leaves free the smaller of these: so many bytes, or that part of the disk.
DISK_RESERVE = 10 * 2**30
DISK_RESERVE_SHARE = 0.1
# All of a user's pools park at most this in a home folder, unless the user chose it.
HOME_LIMIT = 5 * 2**30
# A pool touches its folder this often. One that another host's pool has left untouched for the
# longer time is removed: that is twice the longest `lease_timeout`.
TOUCH_EVERY = 3600.0
ABANDONED_AFTER = 28 * 86400.0

# Past this many sizes of worker, a task also takes one that is up to twice what it asked for.
MANY_SIZES = 8
# Later calls of a function start larger only after this many have run out of memory. So many of
# them then count as one that fitted, so that the smaller size is tried again in the end.
LEAST_RERUNS = 3
LARGER_STARTS_PER_FIT = 20
# The threads that joblib is told of, where `adapt()` has no bound.
UNBOUNDED_THREADS = 128

# Libraries that only the driver is known to use may delay an agent by this much for each further
# worker, which is less than forking that worker saves. They may take this part of its memory.
PRELOAD_SECONDS_PER_WORKER = 0.12
PRELOAD_MEMORY_SHARE = 0.15
# A library that workers have used may take this part.
LEARNT_MEMORY_SHARE = 1 / 3
