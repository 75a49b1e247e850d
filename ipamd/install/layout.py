"""The names of the plugin's files and folders, on the host and in the image."""

from pathlib import Path

PLUGIN = "aws-cni"
# The container runtime calls loopback itself. Our network configuration chains the others.
COMPANIONS = ("loopback", "portmap", "bandwidth")

# In the host's CNI bin folder. It has a subfolder for each runtime.
FOLDER = "aws-cni.d"
# In a runtime. PROGRAMS holds the plugins, ready to be copied to the CNI bin folder.
PYTHON = "python"
LOADER = "ld.so"
PROGRAMS = "bin"

# In the image, beside the bundled plugins. It holds one runtime.
PREBUILT = "aws-cni.prebuilt"
# A program names its loader by an absolute path, so a runtime works in only one place.
PREBUILT_FOR = Path("/opt/cni/bin")
