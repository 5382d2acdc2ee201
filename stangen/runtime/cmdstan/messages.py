"""Turns the console output of a Stan binary into error messages."""

import re
import signal
from collections import Counter

from stangen.errors import StangenError


def parse_rejections(output: str) -> Counter[str]:
    """Count Stan's rejection messages, without their "Exception:" prefixes."""
    reasons = re.findall(r"^(?:.*Exception: )+(.*?)(?: \(in '[^']*', line (\d+).*)?$", output, re.M)
    return Counter(
        f"{reason} (model.stan, line {line})" if line else reason for reason, line in reasons
    )


def make_process_error(process_name: str, return_code: int, output: str) -> StangenError:
    """Return the error for a process whose output is incomplete."""
    if return_code < 0:
        name = signal.strsignal(-return_code)
        hint = " The system may have run out of memory." * (return_code == -signal.SIGKILL)
        return StangenError(f"{process_name} was ended by a signal ({name}).{hint}")
    if return_code == 0 and "Exception initializing" not in output:
        return StangenError(
            f"{process_name} could not write all its output. The disk of the temporary directory "
            "is probably full: free some space, or set TMPDIR to a directory on another disk."
        )
    reasons = [reason for reason, _ in parse_rejections(output).most_common(3)]
    final_lines = output.rpartition("num_threads")[2].strip().splitlines()[1:]
    details = reasons or [line for line in final_lines if line.strip()][-4:]
    return StangenError("\n  ".join([f"{process_name} stopped. Stan said:", *details]))
