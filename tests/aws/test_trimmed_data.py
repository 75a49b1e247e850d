"""The client works from our cut-down copy of botocore's data as it would from the whole."""

import json
import subprocess
import sys

# Prints, for every region, the EC2 and STS endpoints. It makes no call.
ENDPOINTS = """
import json
import botocore.session
session = botocore.session.get_session()
regions = [
    region
    for partition in session.get_available_partitions()
    for region in session.get_available_regions("ec2", partition)
]
clients = (session.create_client(name, region) for region in regions for name in ("ec2", "sts"))
print(json.dumps([[c.meta.partition, c.meta.region_name, c.meta.endpoint_url] for c in clients]))
"""
# Prints how many bytes the client holds.
MEMORY = """
import tracemalloc
from ipamd.aws.client import Client
tracemalloc.start()
client = Client("us-east-1", "http://127.0.0.1:1")
client.prepare()
print(tracemalloc.get_traced_memory()[0])
"""
OFFLINE = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "test",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def printed(program, **env):
    return json.loads(subprocess.check_output([sys.executable, "-c", program], env=OFFLINE | env))


def test_every_region_has_the_endpoints_that_botocore_gives_it(pytestconfig):
    trimmed = printed(ENDPOINTS, AWS_DATA_PATH=str(pytestconfig.rootpath / "ipamd/aws/data"))
    assert ["aws-cn", "cn-north-1", "https://ec2.cn-north-1.amazonaws.com.cn"] in trimmed
    assert trimmed == printed(ENDPOINTS)


def test_making_the_client_takes_a_few_mib_where_the_whole_data_takes_over_twenty():
    assert printed(MEMORY) < 6 << 20
