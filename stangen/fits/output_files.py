"""Recognizes stangen's output files by their content, so that no other file is replaced."""

import re
from pathlib import Path

_PREFIX_BYTES = 65_536
_REPORT_SIGNATURE = rb"<!DOCTYPE html>[\s\S]{0,1000}: stangen report</title>"
# For each file suffix, a pattern that matches the start of the file.
_SIGNATURES = {
    ".stan": rb"//[^\n]*\s(// )?generated\s(// )?by\s(// )?stangen",
    ".md": rb"\|  \| .*\n\| --- \|",
    ".png": rb"\x89PNG[\s\S]{0,100}Software\0stangen",
}
_CSV_HEADERS = [
    rb".*,PRED(,IPRED(,[^,\n]+)*)?\n",  # simulate
    rb".*,(\w+)_q5,\1_q50,\1_q95\b",  # predict, and a report's individuals.csv
    rb"section,fit,name,value\b",  # compare
]
_RANKS_SIGNATURE = (
    rb".*\n(0\.\d+[,\n]|[\d.]+e-\d+[,\n]){10}"  # calibrate: fractions from the first row on
)


def is_generated_file(path: Path) -> bool:
    """Whether `path` is a regular file in the format of one of stangen's outputs."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        prefix = file.read(_PREFIX_BYTES)
    if path.name.endswith((".data.json", ".init.json")):
        program = path.with_suffix("").with_suffix(".stan")
        return b"\n" not in prefix.rstrip() and is_generated_file(program)
    if path.name == "ranks.csv" and re.match(_RANKS_SIGNATURE, prefix):
        return True
    suffix = path.suffix.lower()
    patterns = (
        [_SIGNATURES[suffix]] if suffix in _SIGNATURES else [_REPORT_SIGNATURE, *_CSV_HEADERS]
    )
    return any(re.match(pattern, prefix) for pattern in patterns)
