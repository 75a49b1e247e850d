"""The guest's first file system. It mounts the machine's, and hands over to `init.py`."""

import lzma
import shlex
import stat
import sys
from pathlib import Path

from ipamd.lab.environment import program
from ipamd.lab.guest.image import Image

SHARE = "machine"

_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay")
# The overlay takes every write, so the guest may change any file and the machine sees none of it.
_SCRIPT = """#!/busybox sh
set -e
for name in insmod mkdir mount switch_root; do alias $name="/busybox $name"; done
for module in /*.ko; do insmod $module; done
mkdir /machine /changes /new
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 {share} /machine
mount -t tmpfs -o mode=755 tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/machine,upperdir=/changes/upper,workdir=/changes/work overlay /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t devtmpfs devtmpfs /new/dev
mkdir -p /new/dev/pts /new/dev/shm /new/lib/modules/{release}
mount -t devpts devpts /new/dev/pts
mount -t tmpfs tmpfs /new/dev/shm
mount -t tmpfs -o mode=755 tmpfs /new/run
mount -o bind /machine/{modules} /new/lib/modules/{release}
mkdir -p /new/run/guest/asked
/busybox cp /busybox /modprobe /new/run/guest
echo /run/guest/modprobe >/new/proc/sys/kernel/modprobe
/busybox ip link set lo up
exec /busybox switch_root /new {python} -IS {init}
"""
# The kernel asks again and again for modules that do not exist, and modprobe is slow to say so.
_MODPROBE = """#!/run/guest/busybox sh
case $3 in netdev-*) exit 1 ;; esac
asked="/run/guest/asked/$3"
[ -e "$asked" ] || {{ {modprobe} "$@"; echo $? >"$asked"; }}
read -r status <"$asked"
exit "${{status:-0}}"
"""


def build(image: Image) -> bytes:
    words = {
        "share": SHARE,
        "release": image.modules.name,
        "modules": image.modules,
        "modprobe": program("modprobe"),
        "python": Path(sys.executable).resolve(),
        "init": Path(__file__).resolve().with_name("init.py"),
    }
    quoted = {name: shlex.quote(str(word)) for name, word in words.items()}
    files = {
        "init": _SCRIPT.format_map(quoted).encode(),
        "modprobe": _MODPROBE.format_map(quoted).encode(),
        "busybox": Path(program("busybox")).read_bytes(),
    }
    for number, module in enumerate(image.files_to_load(*_MODULES)):
        content = module.read_bytes()
        files[f"{number:02}.ko"] = lzma.decompress(content) if module.suffix == ".xz" else content
    return b"".join(_member(*file) for file in (*files.items(), ("TRAILER!!!", b"")))


def _member(name: str, content: bytes) -> bytes:
    """An executable file in cpio's newc format."""
    fields = (0, stat.S_IFREG | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
    header = "".join(("070701", *(f"{field:08x}" for field in fields), name, "\0")).encode()
    return b"".join(part + bytes(-len(part) % 4) for part in (header, content))
