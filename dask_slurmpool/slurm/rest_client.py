"""Talk to slurmrestd: the API's version, the token, and replies that may be huge."""

import asyncio
import base64
import contextlib
import json
import logging
import math
import os
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from tornado.httpclient import HTTPClientError
from tornado.simple_httpclient import SimpleAsyncHTTPClient

from ..debug import debug
from ..errors import SettingsError
from ..model.tunables import COMMAND_TIMEOUT
from ..tasks import in_thread
from .site import Unavailable, Unconfirmed

logger = logging.getLogger(__name__)

# Those that have been tested, the newest first, and then those to come. A server that has
# 0.0.39 has one of its neighbours too.
VERSIONS = (45, 44, 43, 42, 41, 40, 38, 37, 36, *range(46, 54))
_RENEW_SECONDS = 60
_LARGEST_REPLY = 2**31
_NOT_AUTHENTIC = re.compile(r"authentication|credential|\btoken\b", re.IGNORECASE)
_ADVICE = (
    "Set SLURM_JWT to a token from `scontrol token`, or give `token` a function that gets a "
    "new one."
)


class BadToken(Unavailable):
    """There is no token that the server accepts, until the user does something."""


class ExpiredToken(BadToken):
    """The newest token to be had says itself that it has expired."""


class Rejected(Unavailable):
    """slurmrestd answered, with an error."""


class Token(NamedTuple):
    """A JWT, and what it says of itself."""

    secret: str
    user: str
    expiry: float

    def __repr__(self) -> str:
        return f"Token(user={self.user!r})"


def read_token(given: object) -> Token:
    """A JWT, also as `scontrol token` prints it. Only the server can tell if it is genuine."""
    text = given.decode(errors="replace") if isinstance(given, bytes) else str(given or "")
    secret = text.strip().removeprefix("SLURM_JWT=")
    if not re.fullmatch(r"[!-~]+", secret):
        raise BadToken(f"There is no token for slurmrestd, or it is not one word. {_ADVICE}")
    with contextlib.suppress(ValueError, IndexError, AttributeError, TypeError):
        claims = json.loads(base64.urlsafe_b64decode(secret.split(".")[1] + "=="))
        user = claims.get("sun") or claims.get("username") or ""
        return Token(secret, str(user), float(claims.get("exp", math.inf)))
    return Token(secret, "", math.inf)


def decode(body: bytes) -> dict[str, Any]:
    """A reply as a dict. One that is not JSON is an error's text."""
    # The hook is Python code, so the event loop's thread gets its turns during a long parse.
    with contextlib.suppress(ValueError):
        if isinstance(content := json.loads(body, object_hook=lambda found: found), dict):
            return content
    return {"errors": [{"error": body[:500].decode(errors="replace")}]}


def error_text(reply: dict[str, Any]) -> str:
    """What a reply says went wrong, with the words of the site's filter."""
    said = [
        str(error[key]).strip()
        for error in reply.get("errors") or ()
        for key in ("description", "error")
        if error.get(key)
    ]
    if said and (from_filter := reply.get("job_submit_user_msg")):
        said.insert(0, from_filter.strip())
    return "; ".join(dict.fromkeys(said))


class RestClient:
    """Makes requests in the newest version of the API that both sides know."""

    def __init__(self, url: str, token: Callable[[], str] | None) -> None:
        parts = urlsplit(url)
        self._user = unquote(parts.username or "")
        self.version = VERSIONS[0]
        self._root = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
        self._get_token = token or (lambda: os.environ.get("SLURM_JWT", ""))
        self._token: Token | None = None
        self._http: SimpleAsyncHTTPClient | None = None
        self._warned = True  # until it is open, an error is raised instead

    @property
    def user(self) -> str:
        """The one in the URL, or else in the token; empty if neither names one."""
        return self._user or (self._token.user if self._token else "")

    def url(self, path: str) -> str:
        return f"{self._root}/slurm/v0.0.{self.version}/{path}"

    async def open(self) -> None:
        self._http = SimpleAsyncHTTPClient(force_instance=True, max_buffer_size=_LARGEST_REPLY)
        try:
            for self.version in VERSIONS:
                if (await self._fetch("GET", "ping", None, await self._valid_token()))[0] != 404:
                    try:
                        await self.call("GET", "partitions")  # a ping does not check the token
                    except Rejected:  # they may be private
                        await self.call("GET", "diag")
                    self._warned = False
                    return
        except Rejected as error:
            raise SettingsError(f"{self._root} said: {error}. Check the URL and token.") from None
        except Unavailable as error:
            raise SettingsError(str(error)) from None
        raise SettingsError(
            f"{self._root} offers no version of Slurm's API from v0.0.{min(VERSIONS)} to "
            f"v0.0.{max(VERSIONS)}. Give the URL of slurmrestd, without the part from /slurm on."
        )

    def close(self) -> None:
        if self._http:
            self._http.close()

    async def call(self, method: str, path: str, body: Any = None) -> dict[str, Any]:
        try:
            try:
                reply = await self._call(method, path, body)
            except BadToken:
                self._token = None
                reply = await self._call(method, path, body)
        except BadToken as error:
            if not self._warned:
                logger.warning("%s Until then the pool can only keep or end its jobs.", error)
            self._warned = True
            raise
        self._warned = False
        return reply

    async def _call(self, method: str, path: str, body: Any) -> dict[str, Any]:
        token = await self._valid_token()
        debug("Request: %s %s %s", method, path, body["job"] if body else "")
        status, content = await self._fetch(method, path, body, token)
        reply = await in_thread(decode, content)
        words = error_text(reply).replace(token.secret, "...")
        debug("Reply to %s %s: %d %s %s", method, path, status, words, _summary(reply))
        if status < 300 and not words:
            return reply
        if status in (401, 511) or _NOT_AUTHENTIC.search(words):
            raise BadToken(f"slurmrestd does not accept the token ({words or status}). {_ADVICE}")
        if status in (502, 503, 504):  # a proxy's, or the controller is away
            raise Unconfirmed(f"slurmrestd: HTTP {status}: {words}")
        raise Rejected(words or f"HTTP {status}")

    async def _valid_token(self) -> Token:
        if self._token is None or self._token.expiry < time.time() + _RENEW_SECONDS:
            try:
                given = await asyncio.wait_for(asyncio.to_thread(self._get_token), COMMAND_TIMEOUT)
            except Exception as error:
                # Its text is left out: a failed command's may hold the token.
                raise BadToken(f"The `token` function raised {type(error).__name__}.") from None
            self._token = read_token(given)
        if self._token.expiry < time.time():
            raise ExpiredToken(f"The token expired on {time.ctime(self._token.expiry)}. {_ADVICE}")
        return self._token

    async def _fetch(self, method: str, path: str, body: Any, token: Token) -> tuple[int, bytes]:
        assert self._http
        headers = {"X-SLURM-USER-TOKEN": token.secret, "Accept": "application/json"}
        if user := self._user or token.user:
            headers["X-SLURM-USER-NAME"] = user
        if body is not None:
            headers["Content-Type"] = "application/json"
        try:
            response = await self._http.fetch(
                self.url(path),
                method=method,
                headers=headers,
                body=None if body is None else json.dumps(body, ensure_ascii=False),
                request_timeout=COMMAND_TIMEOUT,
                follow_redirects=False,  # the token goes to this server alone
                raise_error=False,
            )
        except (OSError, HTTPClientError) as error:
            debug("No reply to %s %s: %s", method, path, error)
            raise Unconfirmed(f"slurmrestd at {self._root} did not answer: {error}") from None
        return response.code, response.body


def _summary(reply: dict[str, Any]) -> dict[str, Any]:
    """For the log. Whole records hold scripts and other users' jobs."""
    shown = "job_id", "job_state", "state_reason", "nodes", "time_limit", "end_time"
    jobs = [{key: job.get(key) for key in shown} for job in (reply.get("jobs") or ())[:20]]
    counts = {key: len(reply[key]) for key in ("jobs", "nodes", "partitions") if reply.get(key)}
    return {"job_id": reply.get("job_id"), "records": counts, "first jobs": jobs}
