"""A cloud on the loopback address, and a node's view of it through the real boto3."""

import http.client
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from ipamd.lab.cloud import Cloud


class Site:
    """A cloud with one instance. Requests from 127.0.0.1 count as that instance's."""

    def __init__(self, session, instance_type, subnet_size, latency, seed):
        self.ports = {}
        self.cloud = Cloud(subnet_size, latency, self._remember, seed)
        self.primary = self.cloud.launch(instance_type)
        self.instance = self.primary.instance_id
        self.eni = self.primary.eni_id
        self.cloud.stand_in("127.0.0.1", self.instance)
        self.ec2_url, self.metadata_url = self.cloud.serve("127.0.0.1")
        self._session = session
        self.ec2 = self.client()
        self.subnet, self.vpc = (self.truth(self.eni)[key] for key in ("SubnetId", "VpcId"))

    def _remember(self, ports):
        self.ports = {port.eni_id: port for port in ports}

    def client(self, timeout=20):
        config = Config(retries={"total_max_attempts": 1}, read_timeout=timeout, proxies={})
        return self._session.client("ec2", endpoint_url=self.ec2_url, config=config)

    def create(self, **params):
        reply = self.ec2.create_network_interface(**{"SubnetId": self.subnet, **params})
        return reply["NetworkInterface"]["NetworkInterfaceId"]

    def attach(self, eni, device=1, **params):
        params = {"InstanceId": self.instance, "DeviceIndex": device, **params}
        return self.ec2.attach_network_interface(NetworkInterfaceId=eni, **params)["AttachmentId"]

    def assign(self, count=None, eni=None, **params):
        if count is not None:
            params["SecondaryPrivateIpAddressCount"] = count
        reply = self.ec2.assign_private_ip_addresses(NetworkInterfaceId=eni or self.eni, **params)
        return [each["PrivateIpAddress"] for each in reply["AssignedPrivateIpAddresses"]] + [
            each["Ipv4Prefix"] for each in reply["AssignedIpv4Prefixes"]
        ]

    def find(self, filters=None):
        listed = [{"Name": name, "Values": values} for name, values in (filters or {}).items()]
        enis = self.ec2.describe_network_interfaces(Filters=listed)["NetworkInterfaces"]
        return {eni["NetworkInterfaceId"] for eni in enis}

    def truth(self, eni):
        found = self.cloud.admin("DescribeNetworkInterfaces", {"NetworkInterfaceIds": [eni]})
        return found["NetworkInterfaces"][0]

    def secondaries(self, eni=None):
        addresses = self.truth(eni or self.eni)["PrivateIpAddresses"]
        return [each["PrivateIpAddress"] for each in addresses if not each["Primary"]]

    def free(self, subnet=None):
        subnets = self.ec2.describe_subnets(SubnetIds=[subnet or self.subnet])["Subnets"]
        return subnets[0]["AvailableIpAddressCount"]

    def http(self, method, url, headers=None, body=None, source="127.0.0.1"):
        parts = urlsplit(url)
        connection = http.client.HTTPConnection(parts.netloc, source_address=(source, 0))
        with closing(connection):
            connection.request(method, parts.path or "/", body, headers or {})
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def token(self, ttl=60, source="127.0.0.1"):
        headers = {"X-aws-ec2-metadata-token-ttl-seconds": str(ttl)}
        return self.http("PUT", f"{self.metadata_url}/latest/api/token", headers, source=source)

    def metadata(self, path, token=None, source="127.0.0.1", under="meta-data"):
        """The text at a path, or the HTTP status if it is not 200."""
        headers = {"X-aws-ec2-metadata-token": token or self.token(source=source)[1]}
        url = f"{self.metadata_url}/latest/{under}/{path}"
        status, text = self.http("GET", url, headers, source=source)
        return text if status == 200 else status

    def about(self, eni, key):
        return self.metadata(f"network/interfaces/macs/{self.truth(eni)['MacAddress']}/{key}")


@pytest.fixture(autouse=True)
def _no_real_metadata(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="session")
def session():
    return boto3.Session("lab", "lab", region_name="us-east-1")


@pytest.fixture
def new_site(session):
    sites = []

    def make(instance_type="t3.small", subnet_size=24, latency="none", seed=0):
        sites.append(Site(session, instance_type, subnet_size, latency, seed))
        return sites[-1]

    yield make
    for each in sites:
        each.ec2.close()
        each.cloud.close()


@pytest.fixture
def site(new_site):
    return new_site()


@pytest.fixture
def refused():
    @contextmanager
    def expect(code, status=None):
        with pytest.raises(ClientError) as caught:
            yield caught
        assert caught.value.response["Error"]["Code"] == code
        assert status in (None, caught.value.response["ResponseMetadata"]["HTTPStatusCode"])

    return expect


@pytest.fixture
def time_when():
    """Waits for a condition, and returns the monotonic time at which it held."""

    def wait(condition):
        deadline = time.monotonic() + 20
        while not condition():
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.02)
        return time.monotonic()

    return wait
