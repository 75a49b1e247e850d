"""Runs a program under the guest kernel, in qemu. The guest has no NIC and no disk.

qemu gets every file by descriptor and dies with this process, so there is nothing to clean up.
"""

import marshal
import os
import platform
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ipamd.errors import Problem
from ipamd.lab import environment
from ipamd.lab.entry import FORWARDED
from ipamd.lab.guest import image, init, initramfs

_MEMORY_MIB = 3072
_BOOT_SECONDS = 300
_BOARDS = {
    "x86_64": ("pc", "Nehalem,+rdrand", "console=ttyS0 no_timer_check tsc=reliable"),
    "aarch64": ("virt", "cortex-a72", "console=ttyAMA0"),
}
_KERNEL_OPTIONS = "quiet panic=-1 mitigations=off init_on_alloc=0 cryptomgr.notests apparmor=0"


def run(argv: Sequence[str]) -> int:
    """Pass this process's streams and signals to the program, and return its exit status."""
    emulator = environment.check_guest(platform.machine())
    # Otherwise a socket would take the number of a stream that the caller has closed.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= init.STDERR:
        pass
    os.close(spare)
    control, inputs = socket.socketpair(), socket.socketpair()
    log = os.memfd_create("console")
    qemu = _boot(emulator, image.fetch(), control[1], inputs[1], log)
    try:
        status = _relay(argv, control[0], inputs[0])
    finally:
        qemu.kill()
        qemu.wait()
    if status is None:
        lines = Path(f"/proc/self/fd/{log}").read_text(errors="replace").splitlines()
        # A panic's backtrace says less than what came before it.
        end = next((n + 1 for n, line in enumerate(lines) if "Kernel panic" in line), len(lines))
        said = " | ".join(lines[max(end - 4, 0) : end]) or "it said nothing"
        raise Problem(
            f"the guest stopped before the program ended ({said})",
            f"check that the machine has {_MEMORY_MIB} MiB free, and a static busybox",
        )
    return status


def _boot(
    emulator: str, kernel: image.Image, control: socket.socket, inputs: socket.socket, log: int
) -> subprocess.Popen[bytes]:
    board, cpu, console = _BOARDS[platform.machine()]
    first = os.memfd_create("initramfs")
    init.write_all(first, initramfs.build(kernel))
    options = [
        # Emulation works everywhere. KVM hangs in some virtual machines that offer it.
        ("-accel", "tcg"),
        ("-machine", board),
        ("-cpu", cpu),
        # On a busy machine, several emulated cores spend their time waiting for each other.
        ("-smp", "1"),
        ("-m", str(_MEMORY_MIB)),
        ("-nodefaults", "-no-user-config", "-no-reboot"),
        ("-nic", "none"),
        ("-display", "none"),
        ("-serial", "stdio"),
        ("-kernel", str(kernel.kernel)),
        ("-initrd", f"/proc/self/fd/{first}"),
        ("-append", f"{console} {_KERNEL_OPTIONS}"),
        ("-fsdev", "local,id=root,path=/,security_model=none,readonly=on,multidevs=remap"),
        ("-device", f"virtio-9p-pci,fsdev=root,mount_tag={initramfs.SHARE}"),
        ("-device", "virtio-serial-pci,max_ports=3"),
    ]
    for name, end in ((init.CONTROL_PORT, control), (init.INPUT_PORT, inputs)):
        options.append(("-chardev", f"socket,id={name},fd={end.fileno()}"))
        options.append(("-device", f"virtserialport,chardev={name},name={name}"))
    die_with_parent = [environment.program("setpriv"), "--pdeathsig", "KILL", "--"]
    with control, inputs, open(first, "rb"):
        return subprocess.Popen(
            [*die_with_parent, emulator, *(word for option in options for word in option)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=(first, control.fileno(), inputs.fileno()),
            start_new_session=True,  # Ctrl-C is for the program
        )


def _relay(argv: Sequence[str], control: socket.socket, inputs: socket.socket) -> int | None:
    """The program's exit status, or None if the guest stops first."""

    def tell(kind: int, content: bytes) -> None:
        with suppress(ConnectionError):
            control.sendall(init.frame(kind, content))

    if not select.select([control], [], [], _BOOT_SECONDS)[0]:
        return None
    with suppress(ConnectionError):
        for kind, content in init.frames(control.makefile("rb")):
            if kind == init.READY:
                tell(init.ARGUMENTS, _arguments(argv))
                for number in FORWARDED:
                    if signal.getsignal(number) != signal.SIG_IGN:
                        signal.signal(number, lambda which, _: tell(init.SIGNAL, bytes([which])))
                threading.Thread(target=_pass_input, args=(inputs,), daemon=True).start()
            elif kind == init.EXIT:
                return content[0]
            elif not _show(kind, content):
                tell(init.CLOSE, bytes([kind]))
    return None


def _arguments(argv: Sequence[str]) -> bytes:
    env = os.environ | {"PATH": environment.search_path(), environment.GUEST: "1"}
    variables = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
    return marshal.dumps((list(map(os.fsencode, argv)), variables, os.getcwdb()))


def _show(stream: int, content: bytes) -> bool:
    """False if nobody reads that stream any longer."""
    try:
        while content:
            select.select([], [stream], [])  # the caller may have made it non-blocking
            content = content[os.write(stream, content) :]
    except OSError:
        return False
    return True


def _pass_input(inputs: socket.socket) -> None:
    with suppress(OSError):
        while select.select([init.STDIN], [], []) and (content := os.read(init.STDIN, init.CHUNK)):
            inputs.sendall(init.frame(init.STDIN, content))
    with suppress(OSError):
        inputs.sendall(init.frame(init.STDIN))
