"""Changes valid input at random, and reports what makes a parser hang or fail in a wrong way."""

import argparse
import random
import signal
import sys
import time
import traceback
from collections.abc import Sequence

from scripts.fuzzing.targets import TARGETS, Target

_HANG_SECONDS = 2
_TOKENS = (
    *(b"\0", b"\0\0\0\0", b"\xff", b"\xff\xff\xff\xff", b"\x80", b"\x04\0", b"\x01"),
    *(b" ", b",", b"/", b":", b"%", b"-", b"=", b'"', b"[", b"{", b"\\", b"\n", b"\x1b"),
    *(b"9" * 5000, b"[" * 5000, b"1e999", b"nan", b"\\ud800", "é²٣\ufeff".encode()),
)


class Hang(BaseException):
    pass


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/fuzz",
        description=__doc__,
        epilog="Example: scripts/fuzz netlink --seconds 60",
    )
    parser.add_argument("name", nargs="?", choices=TARGETS, help="one parser; else all of them")
    parser.add_argument("--seconds", type=float, default=20, help="for each parser")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    signal.signal(signal.SIGALRM, _raise_hang)
    names = [arguments.name] if arguments.name else list(TARGETS)
    found = [_fuzz(name, TARGETS[name](), arguments.seconds, arguments.seed) for name in names]
    return int(any(found))


def _fuzz(name: str, target: Target, seconds: float, seed: int) -> int:
    choose, end, tried = random.Random(seed), time.monotonic() + seconds, 0
    faults: dict[object, str] = {}  # by the line that raised
    while time.monotonic() < end:
        data, tried = _changed(target.samples, choose), tried + 1
        signal.alarm(_HANG_SECONDS)
        try:
            target.parse(data)
        except target.expected:
            pass
        except (Exception, Hang) as error:  # noqa: BLE001
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((f for f in reversed(frames) if "/python3" not in f.filename), frames[-1])
            where = f"{frame.filename}:{frame.lineno}"
            faults.setdefault((type(error), where), f"{error!r:.200} at {where}\n    {data!r:.600}")
        finally:
            signal.alarm(0)
    print(f"{name}: {tried} inputs, {len(faults)} faults", *faults.values(), sep="\n  ")
    return len(faults)


def _changed(samples: Sequence[bytes], choose: random.Random) -> bytes:
    data = choose.choice(samples)
    for _ in range(choose.randint(1, 4)):
        at, other = choose.randint(0, len(data)), choose.choice(samples)
        start = choose.randint(0, len(other))
        new = choose.choice([b"", choose.randbytes(1), choose.choice(_TOKENS), other[start:][:24]])
        data = data[:at] + new + data[at + choose.choice([0, 1, len(new), len(new), len(data)]) :]
    return data


def _raise_hang(*_: object) -> None:
    raise Hang


sys.exit(main())
