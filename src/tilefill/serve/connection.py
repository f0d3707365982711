"""Reads a body within the limits, then runs the request for only as long as its client stays."""

import asyncio
import re
from dataclasses import dataclass

import numpy as np
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tilefill.files import MAX_JSON_DEPTH
from tilefill.model.options import MAX_PROMPT_BYTES
from tilefill.serve.refusals import Refusal, refusal_for

_PATIENCE_SECONDS = 30
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_DEEPENING = np.zeros(256, np.int8)
_DEEPENING[list(b"[{")], _DEEPENING[list(b"]}")] = 1, -1


class Nesting:
    """Follows the depth of JSON that arrives in pieces."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._backslash = 0, False, b""

    def deepest(self, piece: bytes) -> int:
        plain = _ESCAPE.sub(b"", self._backslash + piece)
        self._backslash = b"\\" * plain.endswith(b"\\")
        parts = plain.split(b'"')
        outside = np.frombuffer(b" " + b"".join(parts[self._in_string :: 2]), np.uint8)
        depths = self._depth + np.cumsum(_DEEPENING[outside], dtype=np.int64)
        self._depth, self._in_string = int(depths[-1]), self._in_string ^ (len(parts) % 2 == 0)
        return int(depths.max())


def _cut_short(status: int, message: str) -> Refusal:
    return Refusal(status, message, headers={"Connection": "close"})


async def _read_body(scope: Scope, receive: Receive) -> bytes | None:
    """None if the client left."""
    too_large = _cut_short(413, f"the body is over the limit of {MAX_PROMPT_BYTES >> 20} MiB; shorten it")
    if int(Headers(scope=scope).get("content-length", 0)) > MAX_PROMPT_BYTES:
        raise too_large
    body, nesting = bytearray(), Nesting()
    while True:
        try:
            message = await asyncio.wait_for(receive(), _PATIENCE_SECONDS)
        except TimeoutError:
            raise _cut_short(408, f"no more of the body came for {_PATIENCE_SECONDS} s; send it again") from None
        if message["type"] == "http.disconnect":
            return None
        body += (piece := message.get("body", b""))
        if len(body) > MAX_PROMPT_BYTES:
            raise too_large
        if b"\0" in piece:  # the JSON reader would take UTF-16, whose depth is not followed here
            raise _cut_short(400, "the body holds NUL bytes; send JSON as UTF-8")
        if nesting.deepest(piece) > MAX_JSON_DEPTH:
            raise _cut_short(400, f"the body's JSON is nested over the limit of {MAX_JSON_DEPTH} deep; flatten it")
        if not message.get("more_body"):
            return bytes(body)


@dataclass(frozen=True)
class Connection:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await _read_body(scope, receive)
        except Refusal as refusal:
            await refusal.response()(scope, receive, send)
            return
        if body is not None:
            MutableHeaders(scope=scope)["content-type"] = "application/json"  # `curl -d` calls it a form
            await self._serve(scope, body, receive, send)

    async def _serve(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        has_begun = False

        async def noting(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        async def answer() -> None:
            try:
                await self.app(scope, unread.get, noting)
            except Exception as error:
                refusal = refusal_for(error)
                if not has_begun:
                    await refusal.response()(scope, receive, send)

        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = asyncio.create_task(answer()), asyncio.create_task(departure())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # the server will not wait for this request
            tasks[0].cancel()
            if has_begun:
                await send({"type": "http.response.body"})
            else:
                await Refusal(503, "the server was stopped; send the request again later").response()(
                    scope, receive, send
                )
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
