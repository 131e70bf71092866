"""The pool's TLS socket, under Dask's own connections."""

import asyncio
import contextlib
import random
import socket
import ssl
import struct
import sys

import pytest
from distributed.comm import CommClosedError, connect, listen
from distributed.comm.core import FatalCommClosedError

from dask_slurmpool.node.keys import hardened
from dask_slurmpool.server.keys import make_keys

KEYS = make_keys()
ENDS = {"dask": KEYS, "driver": hardened(KEYS), "worker": hardened(KEYS, plain_within_host=True)}
SECRET = b"a patient's name " * 1000


@contextlib.asynccontextmanager
async def echoing(end, host="127.0.0.1"):
    async def echo(comm):
        with contextlib.suppress(CommClosedError):
            while True:
                await comm.write(await comm.read())

    async with listen(f"tls://{host}:0", echo, **ENDS[end].get_listen_args("worker")) as listener:
        yield listener.contact_address


@contextlib.asynccontextmanager
async def dialled(address, keys):
    comm = await connect(address, timeout=2, **keys.get_connection_args("worker"))
    try:
        yield comm
    finally:
        comm.abort()


@contextlib.asynccontextmanager
async def relayed(address, change=bytes):
    """The address of a relay on this host, and all the bytes that it has seen."""
    seen = bytearray()

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                seen.extend(data)
                writer.write(change(data))

    async def relay(reader, writer):
        there = await asyncio.open_connection("127.0.0.1", int(address.rpartition(":")[2]))
        await asyncio.gather(copy(reader, there[1]), copy(there[0], writer))

    async with await asyncio.start_server(relay, "127.0.0.1") as server:
        yield f"tls://127.0.0.1:{server.sockets[0].getsockname()[1]}", seen


async def echoed(comm, data):
    await comm.write(data)
    return await comm.read()


@pytest.mark.parametrize("server", ENDS)
@pytest.mark.parametrize("client", ENDS)
async def test_messages_of_any_size_arrive_whole_and_only_two_workers_stop_encrypting(
    client, server
):
    draw = random.Random(0)
    edges = [edge + offset for edge in (2**14, 60 * 2**10, 2**17) for offset in range(-80, 80, 16)]
    messages = [draw.randbytes(size) for size in (0, 1, *edges, 3_000_000, 5)]
    async with echoing(server) as address, dialled(address, ENDS[client]) as comm:
        comm.stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 50_000)
        for message in messages:
            await comm.write(message)
        assert [await comm.read() for _ in messages] == messages
        is_plain = not getattr(comm.stream.socket, "encrypts", True)
        assert is_plain == (client == server == "worker")


async def test_workers_go_on_encrypting_through_a_relay_on_their_own_host():
    async with (
        echoing("worker") as address,
        relayed(address) as (relay, seen),
        dialled(relay, ENDS["worker"]) as comm,
    ):
        assert await echoed(comm, SECRET) == SECRET
        assert len(seen) > 2 * len(SECRET)
        assert b"patient" not in seen


async def test_workers_go_on_encrypting_between_two_addresses():
    async with echoing("worker", "127.0.0.2") as address, dialled(address, ENDS["worker"]) as comm:
        assert await echoed(comm, SECRET) == SECRET
        assert comm.stream.socket.encrypts


async def test_workers_go_on_encrypting_between_hosts_that_see_the_same_ports(monkeypatch):
    async with echoing("worker") as address:
        names = iter(["node1"])
        monkeypatch.setattr(socket, "gethostname", lambda: next(names, "node2"))
        async with dialled(address, ENDS["worker"]) as comm:
            assert await echoed(comm, SECRET) == SECRET
            assert comm.stream.socket.encrypts


async def test_a_changed_byte_closes_the_connection():
    def change(data):
        return data[:-1] + bytes([data[-1] ^ (len(data) > len(SECRET))])

    async with (
        echoing("worker") as address,
        relayed(address, change) as (relay, _),
        dialled(relay, ENDS["worker"]) as comm,
    ):
        assert await echoed(comm, b"short") == b"short"
        with pytest.raises(CommClosedError):
            await echoed(comm, SECRET)


async def test_a_worker_of_another_pool_on_the_same_host_is_refused():
    async with echoing("worker") as address:
        stranger = hardened(make_keys(), plain_within_host=True)
        with pytest.raises(FatalCommClosedError, match="certificate"):
            async with dialled(address, stranger):
                pass


async def test_one_broken_connection_does_not_break_the_others():
    async with (
        echoing("driver") as address,
        dialled(address, ENDS["driver"]) as dead,
        dialled(address, ENDS["driver"]) as alive,
    ):
        await dead.write(bytes(10**7))
        dead.stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        dead.abort()
        for _ in range(20):
            assert await echoed(alive, SECRET) == SECRET


async def test_a_request_that_comes_with_the_handshakes_last_record_is_answered():
    """As over wss, where Tornado has begun to read before the handshake ends."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = KEYS.get_connection_args("worker")["ssl_context"].wrap_bio(incoming, outgoing)
    arguments = ENDS["driver"].get_listen_args("worker")
    async with listen("wss://127.0.0.1:0", print, **arguments) as listener, asyncio.timeout(10):
        reader, writer = await asyncio.open_connection("127.0.0.1", listener.get_host_port()[1])

        async def until_done(step):
            while True:
                with contextlib.suppress(ssl.SSLWantReadError):
                    return step()
                writer.write(outgoing.read())
                incoming.write(await reader.read(2**16))

        await until_done(tls.do_handshake)
        tls.write(b"GET /nothing HTTP/1.1\r\nHost: here\r\n\r\n")
        assert (await until_done(tls.read)).startswith(b"HTTP/1.1 4")
        writer.close()


async def test_threads_switch_sooner_only_while_much_data_moves():
    sys.setswitchinterval(0.005)  # an earlier test's loop may have ended in a hurry
    usual = sys.getswitchinterval()
    async with echoing("driver") as address, dialled(address, ENDS["driver"]) as comm:
        await echoed(comm, SECRET)
        assert sys.getswitchinterval() == usual
        await comm.write(bytes(10**7))
        assert sys.getswitchinterval() < usual
        await comm.read()
    async with asyncio.timeout(10):
        while sys.getswitchinterval() < 0.99 * usual:
            await asyncio.sleep(0.01)


async def test_nothing_can_be_sent_past_the_encryption():
    async with echoing("driver") as address, dialled(address, ENDS["driver"]) as comm:
        assert not any(hasattr(comm.stream.socket, name) for name in ("sendall", "sendmsg", "dup"))
