import json
import sys

# An address is deleted after the first read of a dump that takes several.
DUMPING = """
import json, subprocess
from pyroute2.netlink import NLM_F_DUMP_INTR, rtnl
from ipamd.datapath.netlink.kernel import Address
from ipamd.datapath.netlink.sockets import Netlink

def change(lines):
    subprocess.run(["ip", "-batch", "-"], input="\\n".join(lines), text=True, check=True)

change(f"address add 198.18.{n // 250}.{n % 250 + 1}/32 dev lo" for n in range(2000))

class Disturbed(Netlink):
    interruptions = 0
    def stream(self, kind, selector):
        for number, message in enumerate(super().stream(kind, selector)):
            if number == 0 and not self.interruptions:
                change(["address delete 198.18.0.1/32 dev lo"])
            self.interruptions += bool(message.flags & NLM_F_DUMP_INTR)
            yield message

netlink = Disturbed()
bodies = netlink.dump(rtnl.RTM_GETADDR, bytes([2]) + bytes(7))
found = [str(Address.parse(body).address) for body in bodies]
print(json.dumps([netlink.interruptions, [a for a in found if a.startswith("198.18.")]]))
"""


def test_a_dump_that_a_change_interrupts_is_repeated(launch):
    done = launch(start=False).run(sys.executable, "-c", DUMPING)
    assert done.returncode == 0, done.stderr
    interruptions, addresses = json.loads(done.stdout)
    assert interruptions
    assert "198.18.0.1" not in addresses
    assert len(addresses) == len(set(addresses)) == 1999
