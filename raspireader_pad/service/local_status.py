"""Request the status of the daemon that a configuration describes, from the same machine."""

import fcntl
import socket
import struct

from raspireader_pad.config import Config
from raspireader_pad.errors import ConfigError
from raspireader_pad.service.client import Client
from raspireader_pad.service.endpoints import Endpoint
from raspireader_pad.service.messages import Status

_LOOPBACK_BY_WILDCARD = {"*": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}
_SIOCGIFADDR = 0x8915  # in linux/sockios.h


def fetch_local_status(config: Config) -> Status:
    """Over TCP, this authenticates with the reader's own key, which has the role `monitor`."""
    endpoint = Endpoint.parse(config.endpoint)
    if isinstance(endpoint.address, tuple):
        if not config.server_key:
            raise ConfigError(f"{endpoint} needs server_key in the configuration")
        host, port = endpoint.address
        endpoint = Endpoint((_resolve_bind_host(host), port))
    with Client(str(endpoint), key=config.server_key, server_key=config.server_key) as client:
        return client.status()


def _resolve_bind_host(host: str) -> str:
    """ZeroMQ binds to wildcards and interface names, but connects to neither."""
    if host not in dict(socket.if_nameindex()).values():
        return _LOOPBACK_BY_WILDCARD.get(host, host)
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", host.encode()))[20:24])
