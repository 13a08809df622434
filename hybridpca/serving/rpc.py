"""What the gRPC server and its client share."""

import ipaddress
from functools import cache
from importlib import resources
from types import SimpleNamespace

from hybridpca.errors import SettingError, require_extra

SERVICE = "hybridpca.v1.Models"
TOKEN_VARIABLE = "HYBRIDPCA_TOKEN"
# A client pings this often, to notice a connection that has died in silence.
PING_MILLISECONDS = 10_000


@cache
def messages() -> SimpleNamespace:
    """The classes of hybridpca.proto. Unlike generated code, its descriptors suit every release of protobuf."""
    for module in ("grpc", "grpc_health"):
        require_extra("gRPC", module, "grpc")
    from google.protobuf import descriptor_pb2, message_factory

    described = resources.files(__package__).joinpath("hybridpca.binpb").read_bytes()
    classes = message_factory.GetMessages(descriptor_pb2.FileDescriptorSet.FromString(described).file)
    return SimpleNamespace(**{name.rpartition(".")[2]: kind for name, kind in classes.items()})


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def authorization(token: str) -> str:
    """The value of that header."""
    if not (token.isascii() and token.isprintable()):
        raise SettingError("The token has a line break or another unusual character, but must be printable ASCII.")
    return f"Bearer {token}"
