"""A site reached through slurmrestd. Its jobs are batch jobs, and its nodes are reached by ssh."""

import asyncio
import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

from ..model.jobs import Grant, JobStatus, Prognosis, TimeLimits
from ..model.kinds import Kind
from ..model.ledger import Request
from ..model.offers import NodeClass
from ..model.tunables import COMMAND_TIMEOUT
from ..planning.offers import for_kind
from ..settings import rest_options, values
from ..settings.cluster import Settings
from . import capacity, options, rest_parsers
from .options import MEMORY_OPTIONS, MemoryOption
from .refusals import failed_submission
from .rest_client import BadToken, ExpiredToken, Rejected, RestClient
from .site import NotSubmitted, Site, Unavailable, Unconfirmed, check_existing_job

# The API lists everybody's jobs or nodes, or one. Up to this many are asked for one by one.
_FEW = 16
_PATH = "/usr/local/bin:/usr/bin:/bin"
_FILTERED = (
    "The site's filter may have refused it, and slurmrestd does not always pass its words on. "
    "`sbatch --test-only` with the options in `cluster.job_header` shows them."
)
_NO_REASON = "Unspecified error"
_UNKNOWN_JOB = "Invalid job id"


class RestSite(Site):
    """Submits, follows and cancels batch jobs with HTTP requests."""

    def __init__(self, client: RestClient, settings: Settings) -> None:
        self._client, self._settings = client, settings
        # For each submission that has had no answer, until when its job may yet appear.
        self._unanswered: dict[object, float] = {}
        # For each partition. The last to work is first.
        self._memory_options: defaultdict[Hashable, list[MemoryOption]] = defaultdict(
            MEMORY_OPTIONS.copy
        )

    async def open(self, on_change: Callable[[], None]) -> None:
        await self._client.open()
        await check_existing_job(self, self._settings.job_id)

    async def survey(self, kind: Kind) -> tuple[NodeClass, ...]:
        partitions, nodes = await self._list("partitions"), await self._list("nodes")
        threads = capacity.threads_per_core(kind)
        classes = await asyncio.to_thread(rest_parsers.node_classes, partitions, nodes, threads)
        return for_kind(kind, classes)

    async def submit(self, request: Request, lease: str) -> str:
        ways = self._memory_options[request.kind.partition]
        for option in list(ways):
            try:
                job_id = await self._submit(request, lease, option)
            except NotSubmitted as error:
                perhaps_memory = options.objects_to_memory(error) or _NO_REASON in str(error)
                if option == ways[-1] or not perhaps_memory:
                    raise
            else:
                break
        ways.sort(key=lambda other: other != option)
        return job_id

    async def query(self, job_ids: Collection[str]) -> Mapping[str, JobStatus]:
        if self._unanswered or len(job_ids) > _FEW:
            asked_at, jobs = time.monotonic(), await self._list("jobs")
            self._unanswered = {key: end for key, end in self._unanswered.items() if end > asked_at}
        else:
            jobs = [job for job_id in job_ids for job in await self._job(job_id)]
        ids = set(job_ids)
        return {
            job_id: rest_parsers.status(job, time.time())
            for job in jobs
            if self._is_ours(job, (job_id := str(job["job_id"])) in ids)
        }

    async def time_limits(self, job_id: str) -> TimeLimits:
        jobs, partitions = await self._job(job_id), await self._list("partitions")
        return rest_parsers.time_limits(jobs[0], partitions) if jobs else TimeLimits()

    async def describe(self, job_id: str) -> Grant:
        jobs = [job for job in await self._job(job_id) if str(job["job_id"]) == job_id]
        if not jobs:
            raise Unavailable("Slurm does not know the job")
        now, names = time.time(), values.hosts(jobs[0].get("nodes") or "")
        nodes = []
        with contextlib.suppress(Rejected):  # some sites keep nodes' details private
            for path in [f"node/{name}" for name in names] if len(names) <= _FEW else ["nodes"]:
                nodes += (await self._client.call("GET", path))["nodes"]
        return rest_parsers.grant(jobs[0], {node["name"]: node for node in nodes}, now)

    def failed_before_start(self, job_id: str) -> str:
        return ""

    async def cancel(self, job_ids: Collection[str]) -> None:
        for job_id in job_ids:
            try:
                await self._client.call("DELETE", f"job/{job_id}")
            except Rejected:
                statuses = [rest_parsers.status(job, 0) for job in await self._job(job_id)]
                if any(status.phase != "ended" for status in statuses):
                    raise

    def script(self, request: Request, lease: str) -> str:
        memory_option = self._memory_options[request.kind.partition][0]
        job = json.dumps(self._description(request, memory_option), indent=4, ensure_ascii=False)
        lines = [f"POST {self._client.url('job/submit')}, with the job", *job.splitlines()]
        heading = "".join(f"# {line}\n" for line in [*lines, "and the script"])
        return heading + options.batch_script(lease)

    async def cancel_all(self, job_ids: Collection[str]) -> None:
        await self.cancel(job_ids)
        if self._unanswered:
            found = await self.query(())
            await self.cancel(
                [job_id for job_id, status in found.items() if status.phase != "ended"]
            )

    async def close(self) -> None:
        self._client.close()

    async def _submit(self, request: Request, lease: str, memory_option: MemoryOption) -> str:
        body = {
            "script": options.batch_script(lease),
            "job": self._description(request, memory_option),
        }
        # It stays if the call is cancelled or gets no answer.
        self._unanswered[key := object()] = time.monotonic() + 3 * COMMAND_TIMEOUT
        try:
            job_id = str((await self._client.call("POST", "job/submit", body))["job_id"])
        except BadToken as error:
            self._unanswered.pop(key, None)
            prognosis: Prognosis = "certain" if isinstance(error, ExpiredToken) else "unknown"
            raise NotSubmitted(str(error), prognosis) from None
        except Rejected as error:
            failure = failed_submission(f"{error}\n{_FILTERED * (_NO_REASON in str(error))}")
            if not isinstance(failure, Unconfirmed):
                self._unanswered.pop(key, None)
            raise failure from None
        self._unanswered.pop(key, None)
        return job_id

    def _description(self, request: Request, memory_option: MemoryOption) -> dict[str, Any]:
        version = self._client.version
        chosen = {
            "chdir": "/",
            **options.batch_options(self._settings),
            **options.job_options(request, self._settings, memory_option),
        }
        environment = {"PATH": _PATH} if version < rest_options.TYPED else [f"PATH={_PATH}"]
        return {**rest_options.job_fields(chosen, version), "environment": environment}

    def _is_ours(self, job: Mapping[str, Any], known: bool) -> bool:
        """The list has other users' jobs too, and anyone can copy a name."""
        user = self._client.user
        mine = not user or job.get("user_name") in (user, "", None)
        if known and job["job_id"] != self._settings.job_id:
            return True
        return mine and (known or job.get("name") == self._settings.pool_name)

    async def _job(self, job_id: str) -> list[Any]:
        try:
            return list((await self._client.call("GET", f"job/{job_id}"))["jobs"])
        except Rejected as error:
            if _UNKNOWN_JOB in str(error):
                return []
        # Slurm 20.11 does not say why a job cannot be shown.
        return [job for job in await self._list("jobs") if str(job["job_id"]) == job_id]

    async def _list(self, what: str) -> list[Any]:
        return (await self._client.call("GET", what)).get(what) or []
