"""What the routes share: the model, a place in the queue, and running a request's answers."""

import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse

from tilefill.decoding.request import Decoder
from tilefill.loading.runtime import Runtime
from tilefill.model.model import Model
from tilefill.model.results import Chunk
from tilefill.serve.metrics import Metrics
from tilefill.serve.refusals import refusal_for, to_json
from tilefill.serve.scheduler import Event, Scheduler, Task, Ticket


@dataclass(frozen=True)
class Service:
    model: Model
    runtime: Runtime
    name: str
    decoder: Decoder | None
    """For requests that choose none."""
    scheduler: Scheduler
    metrics: Metrics
    started: int = field(default_factory=lambda: int(time.time()))


@dataclass(frozen=True)
class Place:
    """A request that the queue has room for."""

    service: Service
    ticket: Ticket

    async def start(self, prepare: Callable[[], Sequence[Sequence[Task]]]) -> AsyncIterator[Event]:
        """`prepare` makes the tasks, in a group for each prompt. Its refusals come before any response has begun."""
        self.ticket.assign(await run_in_threadpool(prepare), share_prompts=not self.service.runtime.spec.sees_ahead)
        self.service.scheduler.enqueue(self.ticket)
        return self._recorded()

    async def _recorded(self) -> AsyncIterator[Event]:
        async for task, news in self.ticket.events():
            if isinstance(news, Chunk) and news.result:
                self.service.metrics.record(news.result.stats)
            yield task, news


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


async def _place(service: TheService) -> AsyncIterator[Place]:
    ticket = service.scheduler.reserve()
    try:
        yield Place(service, ticket)
    finally:  # after the response, however it ends
        service.scheduler.release(ticket)


APlace = Annotated[Place, Depends(_place)]


def event_stream(messages: AsyncIterator[Mapping[str, Any]], ending: str = "data: [DONE]\n\n") -> StreamingResponse:
    async def lines() -> AsyncIterator[str]:
        try:
            async for message in messages:
                yield f"data: {to_json(message)}\n\n"
        except Exception as error:
            yield f"data: {to_json(refusal_for(error).body)}\n\n"
        yield ending

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)
