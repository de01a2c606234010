"""Choosing the network interface for gloo in a run on several machines."""

import fcntl
import ipaddress
import os
import socket
import struct
from contextlib import suppress

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address.


def select_gloo_interface() -> str | None:
    """Return the network interface for gloo, or None if its default is usable or no alternative is found.

    gloo listens on the address of the host name. If that is a loopback address or does not resolve, other machines
    cannot connect, and the interface that routes to `MASTER_ADDR` is chosen instead.
    """
    is_multi_node = os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE")
    if INTERFACE_VARIABLE in os.environ or not is_multi_node or _is_host_name_routable():
        return None
    with suppress(OSError, KeyError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))  # For UDP, this sends nothing.
        local_address = probe.getsockname()[0]
        for _, name in socket.if_nameindex():
            if _get_interface_address(probe, name) == local_address:
                return name
    return None


def _is_host_name_routable() -> bool:
    try:
        address = socket.getaddrinfo(socket.gethostname(), None)[0][4][0]
    except OSError:
        return False
    return not ipaddress.ip_address(address).is_loopback


def _get_interface_address(probe: socket.socket, name: str) -> str | None:
    try:
        reply = fcntl.ioctl(probe.fileno(), _SIOCGIFADDR, struct.pack("256s", name.encode()))
    except OSError:
        return None
    return socket.inet_ntoa(reply[20:24])
