"""Streaming documents as server-sent events, as OpenAI's API does."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from aiohttp import web

from toolkit.errors import ToolkitError
from toolkit.protocol.bodies import Document, to_json
from toolkit.serving.api.search import openai_error
from toolkit.serving.errors import status_of

# A client that reads nothing for this long counts as gone.
_WRITE_SECONDS = 30


async def send_events(
    request: web.Request, events: AsyncGenerator[Document, None]
) -> web.StreamResponse:
    """Send each document. An error before the first is raised, so that it gets its own status."""
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers)

    async def send(data: bytes) -> None:
        async with asyncio.timeout(_WRITE_SECONDS):
            await response.write(b"data: " + data + b"\n\n")

    async with aclosing(events):
        first = await anext(events)
        with suppress(ConnectionError, TimeoutError):
            await response.prepare(request)
            await send(to_json(first))
            try:
                async for event in events:
                    await send(to_json(event))
            except ToolkitError as error:
                await send(to_json(openai_error(str(error), status_of(error)[0])))
            await send(b"[DONE]")
    return response
