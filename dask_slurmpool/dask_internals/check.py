"""Look for each private part of Dask that the package uses, before any job exists.

Nodes must have the client's release of Dask, so their parts can be looked for here too.
"""

import inspect
import pkgutil

import distributed

from ..errors import SlurmPoolError

# Attributes of modules and classes. Those that `__init__` sets are found in its code.
PARTS = {
    "distributed.scheduler:Scheduler": (
        "_comms _ongoing_background_tasks aliases allowed_failures check_worker_ttl "
        "client_comms client_releases_keys "
        "clients contact_address extensions get_comm_cost handle_worker_status_change handlers "
        "host_info idle listen_address periodic_callbacks plugins remove_worker "
        "resources restart_workers rpc running stream_comms tasks "
        "transition transitions workers "
        "add_replica bulk_schedule_unrunnable_after_adding_worker client_desires_keys gather "
        "gather_on_worker get_who_has is_rootish new_task remove_replica stream_handlers "
        "stimulus_queue_slots_maybe_opened update_data valid_workers worker_plugins worker_send "
        "WORKER_SATURATION _add_to_processing decide_worker_rootish_queuing_enabled "
        "nanny_plugins idle_task_count queued set_metadata total_nthreads unrunnable validate"
    ),
    "distributed.scheduler:TaskState": (
        "actor dependencies dependents get_nbytes host_restrictions key loose_restrictions prefix "
        "priority processing_on resource_restrictions state suspicious waiters waiting_on who_has "
        "worker_restrictions has_lost_dependencies run_spec set_nbytes _queueable"
    ),
    "distributed.scheduler:WorkerState": (
        "actors address clean executing has_what long_running memory_limit name nbytes nthreads "
        "occupancy processing resources status host last_seen server_id"
    ),
    "distributed.scheduler:TaskPrefix": "duration_average max_exec_time name states suspicious",
    "distributed.scheduler:ClientState": "wants_what",
    "distributed.stealing:WorkStealing": "in_flight in_flight_tasks move_task_request",
    "distributed.shuffle._scheduler_plugin:ShuffleSchedulerPlugin": (
        "_calculate_worker_for active_shuffles"
    ),
    "distributed.shuffle._core:SchedulerShuffleState": "participating_workers",
    "distributed.shuffle._core": "barrier_key id_from_key",
    "distributed.client:Client": (
        "_handle_report_task _instances _periodic_callbacks _shutdown _start _start_arg "
        "_state_handlers _stream_handlers _timeout connection_args extensions rpc scheduler_file"
    ),
    "distributed.deploy.cluster:Cluster": "_sync_cluster_info_task _watch_worker_status_task",
    "distributed:Client": "_restart _scatter",
    "distributed.core:ConnectionPool": "connection_args",
    "distributed.comm:Comm": "_instances",
    "distributed.deploy.spec:SpecCluster": (
        "_close _get_logs _start _update_worker_status _wait_for_workers"
    ),
    "distributed.security:Security": "_get_tls_context",
    "distributed.nanny": "WorkerProcess",
    "distributed.nanny:Nanny": "close_gracefully instantiate",
    "distributed.worker:Worker": (
        "_instances active_threads execute handle_stimulus trigger_profile"
    ),
    "distributed.worker": "get_data_from_worker",
    "distributed.publish:PublishExtension": "datasets",
    "distributed.protocol.utils": "host_array",
    "distributed.worker_state_machine": "RescheduleEvent UnpauseEvent",
    "distributed.worker_state_machine:WorkerState": "available_resources executing running tasks",
    "distributed.worker_memory:WorkerMemoryManager": "memory_limit memory_pause_fraction",
    "distributed.protocol.core": "pickle",
    "dask.context:GlobalMethod": "__get__ _key",
    "dask._task_spec": "Task _execute_subgraph convert_legacy_graph",
    "dask.sizeof": "_register_entry_point_plugins",
}


def check_private_parts() -> None:
    missing = [
        f"{place.replace(':', '.')}.{name}"
        for place, names in PARTS.items()
        for name in _missing(place, names.split())
    ]
    if missing:
        raise SlurmPoolError(
            f"distributed {distributed.__version__} lacks what dask_slurmpool relies on: "
            f"{', '.join(missing)}. Upgrade dask_slurmpool, or install an earlier Dask."
        )


def _missing(place: str, names: list[str]) -> list[str]:
    try:
        owner = pkgutil.resolve_name(place)
    except (ImportError, AttributeError):
        return names
    present = set(dir(owner))
    for base in getattr(owner, "__mro__", ()):
        present.update(getattr(base, "__annotations__", ()))
        if code := getattr(inspect.unwrap(base.__init__), "__code__", None):
            present.update(code.co_names)
    return [name for name in names if name not in present]
