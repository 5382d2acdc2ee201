"""Create a virtual environment on Python 3.12 or later, from conda-forge if this one is older."""

import asyncio
import subprocess
import sys
from pathlib import Path

MIN_PYTHON_VERSION = (3, 12)
TOOLS = Path(".tools").absolute()


async def install_python(prefix: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade"]
    subprocess.run([*pip, "--target", str(TOOLS / "rattler"), "py-rattler"], check=True)
    sys.path.insert(0, str(TOOLS / "rattler"))
    import rattler

    packages = await rattler.solve(
        ["conda-forge"], ["python 3.12.*"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(packages, prefix, show_progress=False)


def main(venv: str) -> None:
    python = Path(sys.executable)
    if sys.version_info < MIN_PYTHON_VERSION:
        python = TOOLS / "python/bin/python3.12"
        if not python.exists():
            print(f"Installing Python 3.12 from conda-forge into {TOOLS}.", flush=True)
            asyncio.run(install_python(TOOLS / "python"))
    subprocess.run([str(python), "-m", "venv", venv], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
