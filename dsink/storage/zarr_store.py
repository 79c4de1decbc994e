"""A store's files as Zarr wants them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import zarr.abc.store

from dsink.storage.files import Files
from dsink.storage.retries import retrying_for

Answer = TypeVar("Answer")


class ZarrStore(zarr.abc.store.Store):
    """Reads whole files, and writes them with `write` if it is given one. The caller then holds the lease."""

    supports_writes = True
    supports_deletes = True
    supports_listing = True

    def __init__(self, files: Files, write: Callable[[str, bytes], None] | None = None) -> None:
        super().__init__(read_only=write is None)
        self._files = files
        self._write = write

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ZarrStore) and other._files.url == self._files.url

    def __str__(self) -> str:
        return self._files.url

    async def _call(self, request: Callable[..., Answer], *arguments: Any) -> Answer:
        """An outage is waited out on Zarr's event loop, since a waiting thread would keep the process from exiting."""

        def once() -> Answer:
            with retrying_for(0):
                return request(*arguments)

        return await self._files.retries.call_async(lambda: asyncio.to_thread(once))

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if byte_range is not None:
            raise ValueError("it is sharded")
        data = await self._call(self._files.read, key)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> list[Any]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return await self._call(self._files.read, key) is not None

    async def set(self, key: str, value: Any) -> None:
        assert self._write
        await self._call(self._write, key, value.to_bytes())

    async def delete(self, key: str) -> None:
        await self._call(self._files.delete, key)

    async def delete_dir(self, prefix: str) -> None:
        await self._call(self._files.delete_folder, prefix.rstrip("/"))

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await self._call(self._files.names, prefix.rstrip("/")):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        folder = prefix.rstrip("/")
        for key, _ in await self._call(lambda: [*self._files.sizes(folder)]):
            yield f"{folder}/{key}".lstrip("/")

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")
