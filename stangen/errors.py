"""The errors that users see: a message, and the exit status that goes with it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A position in a user's file; line and column are 1-based."""

    file: str
    line: int
    column: int
    source_line: str = ""


class StangenError(Exception):
    """A check or a run failed."""

    exit_status = 1


class UnsupportedProgramError(StangenError):
    """A runtime cannot load a program with its data."""


class InputError(StangenError):
    """Bad usage, spec or data."""

    exit_status = 2


class DataError(InputError):
    """The dataset fails validation."""


class SpecError(InputError):
    """An error in the spec, with its source location and a hint for correcting it."""

    def __init__(self, location: Location, cause: str, hint: str) -> None:
        super().__init__(location, cause, hint)
        self.location = location
        self.cause = cause
        self.hint = hint

    def __str__(self) -> str:
        location = self.location
        lines = [f"{location.file}:{location.line}:{location.column}: {self.cause}"]
        if location.source_line:
            lines += [f"  {location.source_line}", f"  {' ' * (location.column - 1)}^"]
        return "\n".join([*lines, self.hint])
