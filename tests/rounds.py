"""Seeds for tests that draw their inputs."""

import os
import secrets
import time


def seeds(count):
    """0 to `count - 1`. With DYNCHAIN_TEST_SECONDS, fresh seeds for that long; with DYNCHAIN_TEST_SEED, that one."""
    if "DYNCHAIN_TEST_SEED" in os.environ:
        yield int(os.environ["DYNCHAIN_TEST_SEED"])
    elif "DYNCHAIN_TEST_SECONDS" in os.environ:
        end = time.monotonic() + float(os.environ["DYNCHAIN_TEST_SECONDS"])
        while time.monotonic() < end:
            yield secrets.randbits(31)
    else:
        yield from range(count)


def for_seeds(count, test):
    """Call `test(seed)` for each of `seeds(count)`. A failure names its seed."""
    for seed in seeds(count):
        try:
            test(seed)
        except Exception as error:
            error.add_note(f"To repeat this, set DYNCHAIN_TEST_SEED={seed}")
            raise
