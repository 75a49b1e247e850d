"""Real eBPF filters, attached as aws-eks-nodeagent attaches its own."""

import ctypes
import os
import platform
import socket
import struct

_BPF = {"x86_64": 321, "aarch64": 280}[platform.machine()]
_PROG_LOAD, _SCHED_CLS = 5, 3
_PASS, _DROP = 0, 2
_NEW_FILTER, _CREATE_AND_ACKNOWLEDGE = 44, 0x405
_PARENTS = {"ingress": 0xFFFFFFF2, "egress": 0xFFFFFFF3}
_ALL_PROTOCOLS = socket.htons(3)


def attach_agent(node, veth, denied=()):
    """Its rules drop what these IPv4 addresses send to the pod."""
    attach(node, veth, "ingress", "handle_egress")
    attach(node, veth, "egress", "handle_ingress", denied)


def attach(node, veth, hook, name, denied=(), priority=1, handle=1):
    node.sh(f"tc qdisc show dev {veth} | grep -q clsact || tc qdisc add dev {veth} clsact")
    link, program = node.veths()[veth]["ifindex"], _load(denied)
    direct_action = _attribute(8, struct.pack("=I", 1))
    options = _attribute(6, struct.pack("=I", program)) + _attribute(7, name.encode() + b"\0")
    body = struct.pack("=4xiIII", link, handle, _PARENTS[hook], priority << 16 | _ALL_PROTOCOLS)
    body += _attribute(1, b"bpf\0") + _attribute(2, options + direct_action)
    header = struct.pack("=IHH8x", 16 + len(body), _NEW_FILTER, _CREATE_AND_ACKNOWLEDGE)
    with node.lab.socket(node.name, socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
        netlink.send(header + body)
        assert struct.unpack_from("=i", netlink.recv(4096), 16) == (0,)
    os.close(program)


def _load(denied):
    def instruction(code, registers=0, offset=0, constant=0):
        return struct.pack("<BBhI", code, registers, offset, constant)

    code = [instruction(0xBF, 0x16), instruction(0x20, constant=26)]  # r0 = the source address
    for number, address in enumerate(denied):  # if it is this one, jump to the drop
        code.append(instruction(0x16, 0, len(denied) - number + 1, int(address)))
    for verdict in (_PASS, _DROP) if denied else (_PASS,):
        code += [instruction(0xB7, constant=verdict), instruction(0x95)]
    text, licence = (ctypes.create_string_buffer(each) for each in (b"".join(code), b"GPL"))
    request = struct.pack("=IIQQ", _SCHED_CLS, len(code), *map(ctypes.addressof, (text, licence)))
    program = ctypes.CDLL(None, use_errno=True).syscall(_BPF, _PROG_LOAD, request, len(request))
    assert program >= 0, os.strerror(ctypes.get_errno())
    return program


def _attribute(kind, data):
    return struct.pack("=HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)
