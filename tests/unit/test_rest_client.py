"""Tokens and replies. The rest is tested on a real slurmrestd."""

import asyncio
import base64
import json
import math

import pytest

from dask_slurmpool.slurm.rest_client import BadToken, RestClient, decode, error_text, read_token

CLAIMS = base64.urlsafe_b64encode(b'{"exp": 1000, "sun": "me"}').decode().rstrip("=")
JWT = f"head.{CLAIMS}.signature"


@pytest.mark.parametrize("given", [JWT, f"SLURM_JWT={JWT}\n", JWT.encode()])
def test_a_token_is_taken_as_scontrol_prints_it_and_never_shown(given):
    assert tuple(token := read_token(given)) == (JWT, "me", 1000)
    assert CLAIMS not in repr(token)


def test_a_token_of_another_form_is_left_to_the_server():
    assert tuple(read_token("opaque")) == ("opaque", "", math.inf)


@pytest.mark.parametrize("given", ["", None, "two words", "a\r\nHeader: b"])
def test_what_cannot_be_a_token_is_never_sent(given):
    with pytest.raises(BadToken, match="SLURM_JWT"):
        read_token(given)


async def test_an_expired_token_is_named_without_asking_the_server():
    with pytest.raises(BadToken, match=r"expired on .* 19"):
        await RestClient("http://never-opened", lambda: JWT).call("GET", "jobs")


async def test_a_token_function_that_fails_is_named_without_its_words():
    def fail():
        raise RuntimeError(JWT)

    with pytest.raises(BadToken, match=r"^The `token` function raised RuntimeError\.$"):
        await RestClient("http://never-opened", fail).call("GET", "jobs")


def test_a_reply_that_is_not_json_is_an_errors_text():
    assert error_text(decode(b"<h1>Bad Gateway</h1>")) == "<h1>Bad Gateway</h1>"


async def test_the_loop_has_turns_while_a_huge_reply_is_parsed():
    body = json.dumps({"jobs": [{"job_id": {"number": n}} for n in range(500_000)]}).encode()
    parsing = asyncio.ensure_future(asyncio.to_thread(decode, body))
    turns = 0
    while not parsing.done():
        await asyncio.sleep(0.001)
        turns += 1
    assert len(parsing.result()["jobs"]) == 500_000
    assert turns > 5
