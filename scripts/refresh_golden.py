"""The programs that generated/ must hold. Run this file, or `make golden`, to refresh them."""

import shutil
from pathlib import Path

import stangen

ROOT = Path(__file__).parents[1]
GENERATED = ROOT / "generated"
SPECS = sorted((ROOT / "examples").glob("*.yaml"))
TORSTEN_SPECS = [spec for spec in SPECS if spec.stem != "savic"]  # that target refuses it


def render_other_forms():
    """Return the Torsten and threaded programs, by directory and file name."""
    somatrogon, torsten = ROOT / "examples/somatrogon.yaml", {}
    for spec in TORSTEN_SPECS:
        torsten |= stangen.render(spec, target="torsten")
    for form in ("centered", "semi_centered", "non_centered"):
        torsten |= stangen.render(somatrogon, variant=[form], target="torsten")
    threaded = {
        f"somatrogon_{target}.stan": code
        for target in ("stan", "torsten")
        for code in stangen.render(somatrogon, target=target, overrides=["threading=true"]).values()
    }
    return {GENERATED / "torsten": torsten, GENERATED / "threaded": threaded}


def refresh_golden_files():
    programs = {}
    for spec in SPECS:
        programs |= stangen.render(spec, GENERATED, all_variants=True)
    for path in GENERATED.glob("*.stan"):
        if path.name not in programs:
            path.unlink()
    for directory, files in render_other_forms().items():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        for name, text in files.items():
            (directory / name).write_bytes(text.encode())


if __name__ == "__main__":
    refresh_golden_files()
