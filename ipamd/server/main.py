"""The `ipamd` command. It checks the settings before the slow imports, so a bad one fails fast."""

import argparse
import contextlib
import logging
import os
import signal
import sys

from ipamd import __version__
from ipamd.errors import Problem
from ipamd.server import memory

log = logging.getLogger(__name__)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="ipamd",
        description="The node daemon of routed-eni. It is set by environment variables alone, "
        "which docs/settings.md lists.",
        epilog="Example: WARM_IP_TARGET=5 HOST_CNI_BIN_PATH=/opt/cni/bin "
        "HOST_CNI_CONFDIR_PATH=/etc/cni/net.d ipamd",
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.parse_args()
    _take_upstreams_name()
    memory.before_imports()
    # A container's first process ignores SIGTERM unless it has a handler. The event loop sets its
    # own later.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    _set_environment()
    from ipamd import config
    from ipamd.server import logs

    try:
        settings = config.load(os.environ)
        logs.start(settings)
        # EKS's node monitoring agent counts the lines with these words, to report a crash loop.
        log.info("Starting L-IPAMD: routed-eni %s", __version__)
        for warning in config.misspelt(os.environ):
            log.warning("%s", warning)
        from ipamd.server import daemon

        memory.after_imports()
        daemon.run(settings, config.given(os.environ))
        status = 0
    except Problem as problem:
        print(f"ipamd: {problem}", file=sys.stderr)
        logs.to_file_only(str(problem))
        status = 1
    except Exception:
        log.exception("ipamd has met a bug, and stops so that it can start afresh")
        status = 1
    logging.shutdown()
    sys.stderr.flush()
    # A normal exit would wait for threads that are still calling EC2. Nothing needs their answers.
    os._exit(status)


def _take_upstreams_name() -> None:
    """EKS has a node replaced if it has an aws-node pod and no process of this name."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("aws-k8s-agent")


def _set_environment() -> None:
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # Otherwise pydantic reads every installed package's metadata, to look for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"
