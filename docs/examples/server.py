"""An asyncio server that lands framed messages on the GPU.

A message is a length and a body. The body is frames, each a length and a payload. The reply is the
number of bytes landed. All three numbers are 32 bits, little-endian.
"""

import asyncio
import struct

import devbuf
import devbuf.aio

LENGTH = struct.Struct("<I")


async def receive(connection, into):
    """False if the client hangs up first."""
    while into:
        count = await asyncio.get_running_loop().sock_recv_into(connection, into)
        if count == 0:
            return False
        into = into[count:]
    return True


def split(body):
    frames, view, end = [], memoryview(body), 0
    while end < len(view):
        start = end + LENGTH.size
        end = start + LENGTH.unpack_from(view, end)[0]
        frames.append(body[start:end])
    if end > len(view):
        raise ValueError("a frame runs past the end of its message")
    return frames


async def messages(connection, inbox):
    """Gives the frames of each message, as slices of `inbox` that last until the next."""
    length = bytearray(LENGTH.size)
    while await receive(connection, memoryview(length)):
        (size,) = LENGTH.unpack(length)
        if size > len(inbox):
            raise ValueError(f"a message has {size} bytes, and the limit is {len(inbox)}")
        if await receive(connection, memoryview(inbox[:size])):
            yield split(inbox[:size])


async def handle(connection, dst, stream):
    """Lands each message of one non-blocking connection at the start of the Buffer `dst`."""
    writer = devbuf.aio.Writer(dst, stream=stream)
    # The GPU reads the frames straight from where the socket put them.
    with connection, devbuf.Buffer(2 * len(dst), dst.device, kind="pinned") as inbox:
        async for frames in messages(connection, inbox):
            writer.seek(0)
            landed = await writer.write(frames)
            await asyncio.get_running_loop().sock_sendall(connection, LENGTH.pack(landed))


async def serve(listener, dsts, handle=handle):
    """Takes one client for each Buffer, and returns when all have hung up."""
    listener.setblocking(False)
    streams, tasks = [devbuf.Stream(dsts[0].device) for _ in range(4)], []
    for i, dst in enumerate(dsts):
        connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        tasks.append(asyncio.ensure_future(handle(connection, dst, streams[i % len(streams)])))
    await asyncio.gather(*tasks)


def encode(frames):
    """For clients."""
    body = b"".join(part for it in frames for part in (LENGTH.pack(len(it)), it))
    return LENGTH.pack(len(body)) + body
