"""A site reached through slurmrestd. Its jobs are batch jobs, and its nodes are reached by ssh."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..errors import JobRefusedError
from ..model.jobs import Grant, JobStatus, phase_of
from ..model.kinds import Kind
from ..model.ledger import Request
from ..model.offers import NodeClass
from ..model.tunables import COMMAND_TIMEOUT
from ..planning.offers import for_kind
from ..settings import rest_options, values
from ..settings.cluster import Settings
from . import options, rest_parsers
from .refusals import failed_submission
from .rest_client import BadToken, Rejected, RestClient
from .site import Site, Unavailable, Unconfirmed, check_existing_job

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
    def __init__(self, client: RestClient, settings: Settings) -> None:
        self._client, self._settings = client, settings
        self._live: set[str] = set()  # the pool's jobs that have not been seen to end
        # After a submission that got no answer, there may be others, even ones yet to appear.
        self._unsure_until: float | None = None
        self._ask_memory = True

    async def open(self, on_change: Callable[[], None]) -> None:
        await self._client.open()
        await check_existing_job(self, self._settings.job_id)

    async def survey(self, kind: Kind) -> tuple[NodeClass, ...]:
        partitions, nodes = await self._list("partitions"), await self._list("nodes")
        return for_kind(kind, await asyncio.to_thread(rest_parsers.node_classes, partitions, nodes))

    async def submit(self, request: Request, lease: str) -> str:
        try:
            return await self._submit(request, lease, self._ask_memory)
        except JobRefusedError as error:
            perhaps_memory = options.objects_to_memory(error) or _NO_REASON in str(error)
            if not (self._ask_memory and perhaps_memory):
                raise
        job_id = await self._submit(request, lease, ask_memory=False)
        self._ask_memory = False
        return job_id

    async def query(self) -> Mapping[str, JobStatus]:
        own = {str(self._settings.job_id)} if self._settings.job_id else set()
        if self._unsure_until or len(self._live) > _FEW:
            asked_at, jobs = time.monotonic(), await self._list("jobs")
            if asked_at > (self._unsure_until or 0):
                self._unsure_until = None
        else:
            jobs = [job for job_id in self._live | own for job in await self._job(job_id)]
        statuses = {
            job_id: rest_parsers.status(job, time.time())
            for job in jobs
            if (job_id := str(job["job_id"])) in self._live or self._is_ours(job)
        }
        self._live = {i for i, s in statuses.items() if phase_of(s.state) != "ended"} - own
        return statuses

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
                if any(phase_of(status.state) != "ended" for status in statuses):
                    raise
            self._live.discard(job_id)

    def script(self, request: Request, lease: str) -> str:
        job = json.dumps(self._description(request, self._ask_memory), indent=4, ensure_ascii=False)
        lines = [f"POST {self._client.url('job/submit')}, with the job", *job.splitlines()]
        heading = "".join(f"# {line}\n" for line in [*lines, "and the script"])
        return heading + options.batch_script(lease)

    async def close(self) -> None:
        try:
            await self.cancel(list(self._live))
            if self._unsure_until:
                await self.query()
                await self.cancel(list(self._live))
        finally:
            self._client.close()

    async def _submit(self, request: Request, lease: str, ask_memory: bool) -> str:
        body = {
            "script": options.batch_script(lease),
            "job": self._description(request, ask_memory),
        }
        # Stays set if the call is cancelled or gets no answer.
        before, self._unsure_until = self._unsure_until, time.monotonic() + 3 * COMMAND_TIMEOUT
        try:
            reply = await self._client.call("POST", "job/submit", body)
        except BadToken as error:
            self._unsure_until = before
            raise JobRefusedError(str(error)) from None
        except Rejected as error:
            failure = failed_submission(str(error))
            if isinstance(failure, JobRefusedError) and _NO_REASON in str(error):
                failure = JobRefusedError(f"{failure}\n{_FILTERED}")
            if not isinstance(failure, Unconfirmed):
                self._unsure_until = before
            raise failure from None
        self._unsure_until = before
        self._live.add(job_id := str(reply["job_id"]))
        return job_id

    def _description(self, request: Request, ask_memory: bool) -> dict[str, Any]:
        version = self._client.version
        chosen = {
            "chdir": "/",
            **options.batch_options(self._settings),
            **options.job_options(request, self._settings, ask_memory),
        }
        environment = {"PATH": _PATH} if version < rest_options.TYPED else [f"PATH={_PATH}"]
        return {**rest_options.job_fields(chosen, version), "environment": environment}

    def _is_ours(self, job: Mapping[str, Any]) -> bool:
        """The list has other users' jobs too, and anyone can copy a name."""
        user = self._client.user
        mine = not user or job.get("user_name") in (user, "", None)
        is_lent = job["job_id"] == self._settings.job_id
        return mine and (is_lent or job.get("name") == self._settings.pool_name)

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
