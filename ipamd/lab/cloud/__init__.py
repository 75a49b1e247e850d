"""The lab's EC2 and instance metadata service: state and HTTP only, no kernel work.

`Cloud` tells the router, through callbacks, which attached ENIs (`Port`) need a link and what each
security group allows.
"""

from typing import TYPE_CHECKING

from ipamd.lab.cloud.model import GroupRules, Port, Rule

if TYPE_CHECKING:
    from ipamd.lab.cloud.facade import Cloud

__all__ = ["Cloud", "GroupRules", "Port", "Rule"]


def __getattr__(name: str) -> object:
    # Imported late: every ipamctl command reads the table of faults, and botocore loads slowly.
    if name == "Cloud":
        from ipamd.lab.cloud.facade import Cloud

        return Cloud
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
