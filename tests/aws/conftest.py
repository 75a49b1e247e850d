"""The daemon's EC2 client and the lab's cloud in one process, talking HTTP on the loopback."""

import pytest

from ipamd.aws.client import Client
from ipamd.aws.ec2 import Ec2
from ipamd.aws.metadata import Metadata
from ipamd.lab.cloud import Cloud


class Region:
    """A cloud with one instance. Requests from 127.0.0.1 count as that instance's."""

    def __init__(self, instance_type, subnet_size, latency):
        self.cloud = Cloud(subnet_size, latency, lambda ports: None)
        port = self.cloud.launch(instance_type)
        self.instance_id, self.primary = port.instance_id, port.eni_id
        self.cloud.stand_in("127.0.0.1", self.instance_id)
        self.ec2_url, self.metadata_url = self.cloud.serve("127.0.0.1")
        self.instance = Metadata(self.metadata_url).instance()
        self.client = Client(self.instance.region, self.ec2_url)

    def ec2(self, cluster="", tags=None):
        return Ec2(self.client, self.instance, cluster, tags or {})

    def admin(self, action, **parameters):
        return self.cloud.admin(action, parameters)

    def enis(self):
        found = self.admin("DescribeNetworkInterfaces")["NetworkInterfaces"]
        return {eni["NetworkInterfaceId"]: eni for eni in found}

    def attach_new(self, device, card=0, tags=None, **parameters):
        made = self.admin("CreateNetworkInterface", SubnetId=self.instance.subnet.id, **parameters)
        eni = made["NetworkInterface"]["NetworkInterfaceId"]
        for key, value in (tags or {}).items():
            self.admin("CreateTags", Resources=[eni], Tags=[{"Key": key, "Value": value}])
        where = {"InstanceId": self.instance_id, "DeviceIndex": device, "NetworkCardIndex": card}
        self.admin("AttachNetworkInterface", NetworkInterfaceId=eni, **where)
        return eni


@pytest.fixture
def new_region(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "lab")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "lab")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    regions = []

    def make(instance_type="t3.small", subnet_size=24, latency="none"):
        regions.append(Region(instance_type, subnet_size, latency))
        return regions[-1]

    yield make
    for each in regions:
        each.cloud.close()


@pytest.fixture
def region(new_region):
    return new_region()
