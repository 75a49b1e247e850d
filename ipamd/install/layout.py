"""The names of the plugin's files and folders, on the host and in the image."""

from pathlib import Path

PLUGIN = "aws-cni"
# Standard plugins. The container runtime calls loopback, and our CNI configuration lists the rest.
COMPANIONS = ("loopback", "portmap", "bandwidth")

# A folder in the host's CNI bin folder, with one subfolder for each runtime.
FOLDER = "aws-cni.d"
# Names inside a runtime. PROGRAMS holds the plugins that are copied to the CNI bin folder.
PYTHON = "python"
LOADER = "ld.so"
PROGRAMS = "bin"

# A folder in the image, next to the bundled plugins. It holds one runtime.
PREBUILT = "aws-cni.prebuilt"
# A program refers to its loader by an absolute path, so the prebuilt runtime works only here.
PREBUILT_FOR = Path("/opt/cni/bin")
