"""Random damage to a lab node, and connections through that node to try afterwards."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager
from typing import NamedTuple

from ipamd.lab.spec import INTERNET_ADDRESS, PEER_ADDRESS, SERVICES_ADDRESS

PORT, NODE_PORT, SERVICE = 8080, 30080, "172.20.7.7"

# It loads ipamctl once, and forks for each command, which is several times faster.
_IPAMCTL = """
import json, os, sys
import ipamd.diagnose.trace.on_node
from ipamd.ctl.main import main
for line in sys.stdin:
    if not os.fork():
        sys.argv[1:] = json.loads(line)
        main()
    os.wait()
    print("end", flush=True)
"""
_SERVICES = """nft -f - <<END
table ip proxy {{
    map services {{ type ipv4_addr . inet_proto . inet_service : verdict; }}
    chain web {{ meta l4proto tcp dnat to numgen random mod 1 map {{ 0 : {backend} }} : {port}; }}
    chain pre {{ type nat hook prerouting priority -100;
        ip daddr . meta l4proto . th dport vmap @services; }}
}}
add element ip proxy services {{ {service} . tcp . 80 : goto web }}
END
iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -p tcp --dport {node_port} \
    -j DNAT --to-destination {backend}:{port}
"""


class Flow(NamedTuple):
    client: str  # a pod, or "peer"
    source: str
    server: str  # a target of the lab
    address: str  # the server's own
    dialled: tuple[str, int]


class Site:
    def __init__(self, place, ipamctl):
        self._place, self._node, self._ipamctl = place, place.node, ipamctl
        node, backend = place.node, place.on[2]
        at = {pod: str(address) for pod, address in place.addresses.items()}
        ends = [(f"{node.name}/{backend}", at[backend]), (node.name, str(node.address))]
        outside = [("peer", str(PEER_ADDRESS)), ("internet", str(INTERNET_ADDRESS))]
        self.flows = [
            Flow(pod, at[pod], server, address, dialled)
            for pod in (place.on[0], place.on[1])
            for server, address, dialled in (
                *((*end, (end[1], PORT)) for end in (*ends, *outside)),
                (*ends[0], (SERVICE, 80)),
            )
        ] + [
            Flow("peer", str(PEER_ADDRESS), *ends[0], dialled)
            for dialled in ((at[backend], PORT), (str(node.address), NODE_PORT))
        ] * 2

    def trace(self, flow, live):
        words = ["trace", flow.source, *map(str, flow.dialled), "-ojson", *["--live"] * live]
        with self._node.lab.socket(flow.server) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(("", PORT))
            listener.listen()
            print(json.dumps(words), file=self._ipamctl.stdin, flush=True)
            return json.loads("".join(iter(self._ipamctl.stdout.readline, "end\n")))

    def connects(self, flow, seconds):
        client = "peer" if flow.client == "peer" else f"{self._node.name}/{flow.client}"
        options = {"port": PORT, "via": flow.dialled, "timeout": seconds}
        return bool(self._node.lab.connect(client, flow.server, flow.address, **options))

    @contextmanager
    def damaged(self, chance, flow):
        every = self._nftables, self._iptables, self._routing, self._translation
        kinds = chance.choices(every, (5, 3, 2, 2), k=2)
        scripts = [kind(chance, flow) for kind in dict.fromkeys(kinds)]
        script = "\n".join(make for make, _ in scripts)
        try:
            self._node.sh(script)
            yield script
        finally:
            self._node.run("sh", "-c", "\n".join(undo for _, undo in scripts) + "\nconntrack -F")

    def _names(self, chance, flow):
        """Each is about as likely to concern the flow as not."""
        place = self._place
        address = chance.choice([flow.source, flow.address, flow.dialled[0], "10.0.200.1"])
        return {
            "address": address,
            "network": f"{address.rpartition('.')[0]}.0/24",
            "port": chance.choice([PORT, PORT, flow.dialled[1], 22]),
            "link": chance.choice([*place.links, *(place.veths[pod] for pod in place.on.values())]),
        }

    def _nftables(self, chance, flow):
        conditions = (
            *(
                "ip saddr {address}",
                "ip daddr {address}",
                "ip daddr != {network}",
                'iifname "eni*"',
            ),
            *("tcp dport {port}", "tcp sport {port}", "tcp dport {{ 5-9, 20-{port} }}"),
            *("th dport < {port}", "udp dport {port}", "oifname {link}", "iif != lo"),
            *("ip saddr {{ {network}, 192.168.0.0/16 }}", "ct state new", "ct state established"),
            *("ct status dnat", "ct direction reply", "ct original ip daddr {address}"),
            *("ip daddr . tcp dport {{ {network} . 1-{port}, 10.9.9.9 . 5 }}", "ct mark 0"),
            *("tcp flags & (syn | ack) == ack", "meta mark & 0x80 != 0", "fib daddr type local"),
            *("meta l4proto {{ tcp, sctp }}", "meta nfproto ipv6", "ip ttl > 3"),
        )
        actions = (*["drop", "reject"] * 3, "accept", "return", "counter", "meta mark set 0")
        actions += ("ct state vmap { established : accept, new : drop }",)

        def rule(*more):
            condition = chance.choice(conditions).format(**self._names(chance, flow))
            return f"{condition} {chance.choice((*actions, *more))}"

        hook = chance.choice(["prerouting", "forward", "forward", "postrouting", "input", "output"])
        rules = [rule(), rule("jump inner", "goto inner"), rule("jump inner")]
        inner = rule()
        if hook == "postrouting":  # the kernel cannot reject there
            *rules, inner = (each.replace("reject", "drop") for each in (*rules, inner))
        in_pod = flow.client != "peer" and hook in ("input", "output") and chance.random() < 0.5
        nft = f"ip netns exec {flow.client} nft" if in_pod else "nft"
        table = f"""table inet junk {{
            chain inner {{ {inner}; }}
            chain outer {{
                type filter hook {hook} priority {chance.choice([-170, -120, -50, 10, 150])}
                policy {chance.choice(["accept"] * 5 + ["drop"])}
                ip daddr {SERVICES_ADDRESS} accept; ip saddr {SERVICES_ADDRESS} accept
                {"; ".join(rules)}
            }}
        }}"""
        return f"{nft} -f - <<'END'\n{table}\nEND", f"{nft} delete table inet junk"

    def _iptables(self, chance, flow):
        conditions = (
            *("-s {address}", "-d {network}", "! -d {address}", "-i eni+", "-o {link}", "-p udp"),
            *("-p tcp --dport {port}", "-p tcp -m multiport --sports 1:100,{port}", "-p tcp --syn"),
            *("-m conntrack --ctstate ESTABLISHED", "-m conntrack --ctstate DNAT"),
            *("-m set --match-set junk dst,dst", "-m set ! --match-set junk src,src"),
            *("-m mark ! --mark 0", "-m iprange --src-range 10.0.0.0-{address}"),
        )
        names = self._names(chance, flow)
        tool = (
            f"iptables-{chance.choice(['nft', 'legacy'])} -t {chance.choice(['mangle', 'filter'])}"
        )
        rules = [
            f"FORWARD {condition.format(**names)} -j {chance.choice(['DROP', 'DROP', 'ACCEPT'])}"
            for condition in chance.sample(conditions, 2)
        ]
        make = [
            f"ipset create junk hash:ip,port; ipset add junk {names['address']},{names['port']}"
        ]
        make += [f"{tool} -I {rule}" for rule in rules]
        undo = [*(f"{tool} -D {rule}" for rule in rules), "ipset destroy junk"]
        return "\n".join(make), "\n".join(undo)

    def _translation(self, chance, flow):
        """Sends another port than the flow's to a pod."""
        match = chance.choice(["", "-d {network}", "-d {address}", "-s {address}", "-i {link}"])
        match = match.format(**self._names(chance, flow))
        pod = self._place.addresses[self._place.on[2]]
        rule = f"PREROUTING {match} -p tcp --dport 22 -j DNAT --to {pod}:{PORT}"
        return f"iptables -t nat -I {rule}", f"iptables -t nat -D {rule}"

    def _routing(self, chance, flow):
        names = self._names(chance, flow)
        if names["address"] == str(self._node.address):  # trace itself needs to reach EC2
            names["address"] = flow.source
        pod = self._place.on[2] if flow.client == "peer" else flow.client
        sysctl = "/proc/sys/net/ipv4/conf/{link}/forwarding"
        make, undo = chance.choice(
            [
                *(
                    (f"ip rule add priority 300 {rule}", "ip rule del priority 300")
                    for rule in (
                        "from {address} lookup main",
                        "from {address} lookup 2",
                        "to {address} lookup 3",
                        "to {address} prohibit",
                        "ipproto tcp dport {port} blackhole",
                    )
                ),
                (f"echo 0 > {sysctl}", f"echo 1 > {sysctl}"),
                (
                    f"ip -n {pod} route add unreachable {{address}}",
                    f"ip -n {pod} route del unreachable {{address}}",
                ),
            ]
        )
        return make.format(**names), undo.format(**names)


@contextmanager
def site(place):
    node = place.node
    names = {"service": SERVICE, "port": PORT, "node_port": NODE_PORT}
    node.sh(_SERVICES.format(backend=place.addresses[place.on[2]], **names))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with node.lab.popen(node.name, [sys.executable, "-c", _IPAMCTL], **pipes) as ipamctl:
        yield Site(place, ipamctl)
