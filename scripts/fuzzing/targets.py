"""Each parser, valid input for it, and the errors with which it may refuse other input."""

import atexit
import json
import shutil
import socket
import tempfile
from collections.abc import Callable, Sequence
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import NamedTuple

from pyroute2.netlink import rtnl

from cni import grpc, spec
from ipamd import config
from ipamd.agent.sandboxes import placement
from ipamd.datapath.namespace import scratch
from ipamd.datapath.netlink import kernel, monitor, requests, sockets
from ipamd.datapath.pods import naming
from ipamd.datapath.routing import declared
from ipamd.errors import KernelError, NoAddress, SettingsError
from ipamd.store import checkpoint


class Target(NamedTuple):
    samples: Sequence[bytes]
    parse: Callable[[bytes], object]
    expected: tuple[type[Exception], ...]


def netlink() -> Target:
    """The samples are real messages of the kernel, from a namespace of our own."""
    with scratch() as namespace:
        link = namespace.netlink
        route = kernel.Route(7, ip_network("10.0.0.0/8"), 1)
        link.change("make samples", [requests.set_link(True, index=1), route.add()])
        kinds = rtnl.RTM_GETLINK, rtnl.RTM_GETADDR, rtnl.RTM_GETROUTE, rtnl.RTM_GETRULE
        samples = [sockets.request(k - 2, body) for k in kinds for body in link.dump(k, bytes(16))]
    samples.append(kernel.Neighbour(1, ip_address("10.0.0.1"), "02:00:00:00:00:01").add())
    watched = monitor.Watched((), {1: 7}, (), "", (), declared.PRIORITIES, ())
    parsers = {rtnl.RTM_NEWRULE: kernel.Rule.parse, rtnl.RTM_NEWNEIGH: kernel.Neighbour.parse}

    def parse(data: bytes) -> None:
        # Most changes alter the length. Correct it, so that they get past the header.
        for datagram in data, kernel.packed(len(data)) + data[4:]:
            for message in sockets.messages(datagram):
                monitor.note(monitor.Changes(), message.kind, message.body, watched)
                str(parsers.get(message.kind, bytes)(message.body))

    return Target(samples, parse, (KernelError,))


def http2() -> Target:
    """The plugin reads a server's frames, and the protobuf message in them."""
    message = b"\x08\x01" + grpc.encode(2, b"{}" * 100)
    frames = [
        (4, 0, 0, b"\0\x04\0\x40\0\0"),  # SETTINGS
        (8, 0, 0, b"\0\x3f\0\x01"),  # WINDOW_UPDATE
        (6, 0, 0, bytes(8)),  # PING
        (1, 4, 1, b"\x88"),  # HEADERS
        (0, 0, 1, b"\0" + len(message).to_bytes(4) + message),  # DATA
    ]
    sample = b"".join(len(p).to_bytes(3) + bytes([k, f, 0, 0, 0, s]) + p for k, f, s, p in frames)

    def parse(data: bytes) -> None:
        client, server = socket.socketpair()
        with client, server:
            server.sendall(data)
            server.shutdown(socket.SHUT_WR)
            grpc.decode(grpc.exchange(client, b"/t/Call", b"request", timeout=1))

    return Target([sample], parse, (OSError,))


def aliases() -> Target:
    samples = (
        b"routed-eni/1 3f2a eth0 10.0.1.17,2001:db8::1 default/web-0",
        b"routed-eni/1+ipvlan 3f2a net1 2001:db8::1,169.254.172.9 a%20b/caf%C3%A9",
    )

    def parse(data: bytes) -> None:
        """The daemon stores, logs and writes again whatever it reads from an alias."""
        text = data[:254].partition(b"\0")[0].decode(errors="backslashreplace")
        if found := naming.from_alias(text, "eni0123456789a"):
            assert f"{found} {found.sandbox}".isprintable()
            assert len({address.version for address in found.addresses}) == len(found.addresses)
            requests.set_link(None, index=1, alias=naming.alias(found))
            checkpoint.write(folder, [checkpoint.encode(found)])
            assert checkpoint.peek(folder)[0].sandbox == found.sandbox

    folder = Path(tempfile.mkdtemp(dir="/dev/shm"))  # in memory, since each write is synced
    atexit.register(shutil.rmtree, folder)
    return Target(samples, parse, ())


def settings() -> Target:
    names = [field.alias for field in config.Settings.model_fields.values() if field.alias]
    values = (
        *("true", "5", "90s", "0x80", "10.0.0.0/8, 192.168.0.0/16", "[::1]:61679", "/opt/cni/bin"),
        *('{"a": "b"}', '[{"type": "tuning"}]', "a=b,c", "http://localhost:1/", "sg-1,sg-2"),
    )

    def parse(data: bytes) -> None:
        text = data.replace(b"\0", b"").decode(errors="surrogateescape")  # as os.environ has it
        given = {names[(sum(data) + len(data)) % len(names)]: text}
        config.misspelt({text[:200]: "1"})
        config.load(given)

    return Target([value.encode() for value in values], parse, (SettingsError,))


def calls() -> Target:
    """A CNI call's stdin, with the annotations of a pod."""
    annotations = {placement.STICKY_ANNOTATION: "90s", placement.POOL_ANNOTATION: ""}
    document = {"cniVersion": "1.0.0", "name": "aws-cni", "annotations": annotations}
    defaults = config.load({})

    def parse(data: bytes) -> None:
        found = spec.parse({b"CNI_COMMAND": b"DEL"} | sandbox, data).config.get("annotations")
        if isinstance(found, dict):
            placement.sticky_seconds(defaults, {key: str(value) for key, value in found.items()})

    sandbox = {b"CNI_CONTAINERID": b"c", b"CNI_IFNAME": b"eth0"}
    return Target([json.dumps(document).encode()], parse, (spec.CniError, NoAddress))


TARGETS = {each.__name__: each for each in (netlink, http2, aliases, settings, calls)}
