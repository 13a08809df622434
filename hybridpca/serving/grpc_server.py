"""`hybridpca serve`. Subscribers are coroutines, so any number of slow ones take no thread from the others."""

import asyncio
import hmac
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from hybridpca.errors import HybridPCAError, SettingError
from hybridpca.serving import grpc_calls
from hybridpca.serving.live_model import LiveModel
from hybridpca.serving.rpc import PING_MILLISECONDS, SERVICE, TOKEN_VARIABLE, authorization, is_loopback, messages
from hybridpca.store.folder import reaching

_MOST_WAITING_CALLS = 256
_GRACE_SECONDS = 2


@dataclass(frozen=True)
class Door:
    """Where the server listens, and whom it lets in."""

    host: str
    port: int
    most_request_bytes: int
    certificate: Path | None = None
    private_key: Path | None = None
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (self.certificate is None) != (self.private_key is None):
            raise SettingError("Only one of --tls-cert and --tls-key was given. TLS needs both.")
        if not (is_loopback(self.host) or (self.certificate and self.token)):
            raise SettingError(
                f"--host is {self.host}, which others can reach, so it needs TLS and a token. "
                f"Give --tls-cert and --tls-key, and set ${TOKEN_VARIABLE}."
            )

    def address(self, port: int) -> str:
        return f"[{self.host.strip('[]')}]:{port}" if ":" in self.host else f"{self.host}:{port}"

    def open_in(self, server: grpc.aio.Server) -> int:
        try:
            if self.certificate is None or self.private_key is None:
                return server.add_insecure_port(self.address(self.port))
            pair = _read(self.private_key), _read(self.certificate)
            return server.add_secure_port(self.address(self.port), grpc.ssl_server_credentials([pair]))
        except RuntimeError:
            pem = " and that the certificate and its key are a pair of PEM files" * (self.certificate is not None)
            raise SettingError(f"Cannot listen on {self.address(self.port)}. Check that it is free{pem}.") from None


@asynccontextmanager
async def serving(live: LiveModel, door: Door) -> AsyncIterator[str]:
    """Yields the address."""
    options = [
        ("grpc.max_receive_message_length", door.most_request_bytes),
        # Otherwise a second server would silently share the port.
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", PING_MILLISECONDS // 2),
    ]
    server, checks = grpc.aio.server(options=options), health.aio.HealthServicer()
    with ThreadPoolExecutor(os.process_cpu_count(), "hybridpca-serve") as threads:
        models = _Models(live, door.token, threads)
        server.add_generic_rpc_handlers([models.handler()])
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        port = door.open_in(server)
        await server.start()
        try:
            yield door.address(port)
        finally:
            live.close()
            models.end_streams()
            await checks.enter_graceful_shutdown()
            await server.stop(_GRACE_SECONDS)


class _Models:
    def __init__(self, live: LiveModel, token: str | None, threads: ThreadPoolExecutor) -> None:
        self._live, self._threads = live, threads
        self._expected = token and authorization(token).encode()
        self._waiting, self._ending = 0, False
        live.on_swap = partial(asyncio.get_running_loop().call_soon_threadsafe, self._announce)
        self._swapped = asyncio.Event()
        self._announce()

    def handler(self) -> grpc.GenericRpcHandler:
        calls: dict[str, Any] = {"Watch": grpc.unary_stream_rpc_method_handler(self._watch)}
        for name, work in (("Transform", grpc_calls.transform), ("Score", grpc_calls.score)):
            calls[name] = grpc.unary_unary_rpc_method_handler(self._answering(work))
        return grpc.method_handlers_generic_handler(SERVICE, calls)

    def end_streams(self) -> None:
        self._ending = True
        self._swapped.set()

    def _announce(self) -> None:
        snapshot, swapped = self._live.snapshot, self._swapped
        self._message = messages().Snapshot(version=snapshot.model.version, npz=snapshot.data).SerializeToString()
        self._swapped = asyncio.Event()
        swapped.set()

    async def _watch(self, request: bytes, context: Any) -> None:
        await self._admit(context)
        while not self._ending:
            swapped = self._swapped
            await context.write(self._message)
            await swapped.wait()
        await context.abort(grpc.StatusCode.UNAVAILABLE, "The server is stopping")

    def _answering(self, work: Callable[[Any, bytes], bytes]) -> Callable[[bytes, Any], Awaitable[bytes]]:
        async def answer(request: bytes, context: Any) -> bytes:
            await self._admit(context)
            if self._waiting >= _MOST_WAITING_CALLS:
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "Too many calls are waiting. Try again.")
            self._waiting += 1
            try:
                return await asyncio.wrap_future(self._threads.submit(work, self._live.model, request))
            except HybridPCAError as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
                raise
            finally:
                self._waiting -= 1

        return answer

    async def _admit(self, context: Any) -> None:
        given = dict(context.invocation_metadata()).get("authorization", "")
        if self._expected and not hmac.compare_digest(given.encode(), self._expected):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong")


def _read(path: Path) -> bytes:
    with reaching(path, SettingError):
        return path.read_bytes()
