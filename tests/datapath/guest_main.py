"""Runs the scenarios in the guest, and prints each outcome. An argument chooses one module's."""

import json
import os
import sys
import traceback

from tests.datapath import branches_in_guest, in_guest  # noqa: F401 - it adds its scenarios


def main(module=""):
    last = None
    for function, make_site in in_guest.SCENARIOS:
        if not function.__module__.endswith(module):
            continue
        site, failure = make_site(), None
        if last and site is not last:
            last.node.kill()  # an idle daemon would take some of the emulator's time
        try:
            function(last := site)
        except Exception:  # noqa: BLE001 - it is reported by the test of that name
            failure = traceback.format_exc() + site.node.log()
        print(json.dumps([function.__name__, failure]), flush=True)
    os._exit(0)  # the lab ends with the guest


if __name__ == "__main__":
    main(*sys.argv[1:])
