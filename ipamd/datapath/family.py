"""Constants that differ between IPv4 and IPv6. A family is an IP version number: 4 or 6."""

from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from socket import AF_INET, AF_INET6

Ip = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

BOTH = (4, 6)
AF = {4: AF_INET, 6: AF_INET6}
OF_AF: dict[int, int] = {af: family for family, af in AF.items()}
ANYWHERE: dict[int, Network] = {4: IPv4Network("0.0.0.0/0"), 6: IPv6Network("::/0")}
# The metric that the kernel gives to a route that is added without a metric.
USUAL_METRIC = {4: 0, 6: 1024}
FORWARDING = {4: "net/ipv4/ip_forward", 6: "net/ipv6/conf/all/forwarding"}

POD_GATEWAY = IPv4Address("169.254.1.1")
POD_GATEWAY6 = IPv6Address("fe80::1")
# The link-local address of the VPC's router, on every ENI.
VPC_GATEWAY6 = IPv6Address("fe80:ec2::1")


def pod_gateway(family: int, position: int) -> Ip:
    """A pod's interfaces on several network cards each have a gateway of their own."""
    return (POD_GATEWAY if family == 4 else POD_GATEWAY6) + position


def only(address: Ip) -> Network:
    return IPv4Network(int(address)) if address.version == 4 else IPv6Network(int(address))


def is_single(network: Network) -> bool:
    return network.prefixlen == network.max_prefixlen
