"""Chooses the network interface that gloo uses between nodes.

Left alone, gloo takes the address that the host's name resolves to. On many clusters that is loopback, or an
address that other nodes cannot reach.
"""

import ipaddress
import socket

import psutil


def resolved(host: str) -> str | None:
    """Resolves a host name, preferring IPv4. Returns None if it does not resolve."""
    try:
        return str(min(socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM))[4][0])
    except OSError:
        return None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _addresses() -> dict[str, list[str]]:
    """The addresses of each interface that is up, except the IPv6 link-local one that every interface has."""
    states = psutil.net_if_stats()
    found = {
        name: [
            entry.address
            for entry in entries
            if entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
        if name not in states or states[name].isup
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def _source_address(destination: str) -> str | None:
    """The local address on the route to `destination`. Connecting a UDP socket finds it and sends nothing."""
    family = socket.AF_INET6 if ":" in destination else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((destination, 9))
            return probe.getsockname()[0]
    except OSError:
        return None


def nccl_allows(setting: str, interface: str) -> bool:
    """Whether this value of NCCL_SOCKET_IFNAME allows the interface.

    The value lists prefixes of names. A leading `^` excludes them, and `=` makes them exact names.
    """
    names = setting.removeprefix("^")
    listed = tuple(filter(None, names.removeprefix("=").split(",")))
    matches = interface in listed if names.startswith("=") else interface.startswith(listed)
    return matches != setting.startswith("^")


def interface_to(main_address: str | None, nccl_setting: str | None) -> str | None:
    """The interface on the route to the main node, unless NCCL_SOCKET_IFNAME allows only others."""
    interfaces = _addresses()
    source = _source_address(main_address) if main_address else None
    routed = next((name for name, addresses in interfaces.items() if source in addresses), None)
    allowed = [name for name in interfaces if nccl_setting and nccl_allows(nccl_setting, name)]
    if routed in allowed or not allowed:
        return routed
    return min(allowed, key=lambda name: is_loopback(interfaces[name][0]))
