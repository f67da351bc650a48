"""Records what a server sends over its websocket, as a browser would receive it."""

import asyncio
import threading
from typing import Any

import aiohttp

Event = dict[str, Any]


class EventLog:
    """Listens on a thread of its own until the server closes the connection."""

    def __init__(self, url: str) -> None:
        self._events: list[Event] = []
        self._finished_prompts: set[str] = set()
        self._changed = threading.Condition()
        threading.Thread(target=asyncio.run, args=(self._listen(url),), daemon=True).start()
        with self._changed:
            # ComfyUI greets each client, and only sends events to those that it has greeted.
            if not self._changed.wait_for(lambda: self._events, timeout=60):
                raise TimeoutError(f"No greeting came from {url}.")

    def snapshot(self) -> list[Event]:
        with self._changed:
            return list(self._events)

    def wait_for_prompt(self, prompt_id: str, timeout: float) -> bool:
        """Whether the prompt has ended and is in the history."""
        with self._changed:
            return self._changed.wait_for(lambda: prompt_id in self._finished_prompts, timeout)

    async def _listen(self, url: str) -> None:
        async with aiohttp.ClientSession() as session, session.ws_connect(url, max_msg_size=0) as socket:
            async for message in socket:
                if message.type is aiohttp.WSMsgType.TEXT:
                    self._record(message.json())
                elif message.type is aiohttp.WSMsgType.BINARY:
                    self._record({"type": "binary", "data": message.data})

    def _record(self, event: Event) -> None:
        with self._changed:
            self._events.append(event)
            if event["type"] == "executing" and event["data"]["node"] is None:
                self._finished_prompts.add(event["data"].get("prompt_id"))
            self._changed.notify_all()
