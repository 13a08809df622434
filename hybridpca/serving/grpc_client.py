"""The models that a `hybridpca serve` streams."""

import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from hybridpca.errors import ServiceError, SettingError
from hybridpca.redaction import shown
from hybridpca.serving.rpc import PING_MILLISECONDS, SERVICE, TOKEN_VARIABLE, authorization, is_loopback, messages
from hybridpca.store.folder import Location, reaching
from hybridpca.store.format import Snapshot, decode


class Subscription:
    def __init__(self, url: str, token: str | None, ca: Location | None) -> None:
        self._messages = messages()
        import grpc

        self._label, address = shown(url), urlsplit(url)
        if self._label != url or address.path.strip("/") or not address.netloc.rpartition(":")[2].isdigit():
            raise SettingError(f"{self._label} must be just grpc://HOST:PORT. A token goes in ${TOKEN_VARIABLE}.")
        token = token or os.environ.get(TOKEN_VARIABLE)
        self._metadata = (("authorization", authorization(token)),) if token else ()
        local = is_loopback(address.hostname or "")
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.keepalive_time_ms", PING_MILLISECONDS),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.enable_http_proxy", int(not local)),
        ]
        if local and ca is None:
            self._channel = grpc.insecure_channel(address.netloc, options)
        else:
            with reaching(ca or url, SettingError):
                trusted = None if ca is None else Path(ca).read_bytes()
            self._channel = grpc.secure_channel(address.netloc, grpc.ssl_channel_credentials(trusted), options)

    def watch(self) -> Iterator[Snapshot | None]:
        import grpc

        request, reply = self._messages.WatchRequest, self._messages.Snapshot
        call = self._channel.unary_stream(f"/{SERVICE}/Watch", request.SerializeToString, reply.FromString)
        try:
            for message in call(request(), metadata=self._metadata):
                yield decode(message.npz, f"Version {message.version} from {self._label}")
        except grpc.RpcError as error:
            failure = ServiceError(
                f"Cannot use {self._label}: {str(error.details()).rstrip('.')}. "
                "Check the server, the address, the token and, for TLS, `ca`."
            )
            failure.passing = error.code() == grpc.StatusCode.UNAVAILABLE
            raise failure from None

    def close(self) -> None:
        self._channel.close()
