from pathlib import Path

ROOT_DIRECTORY = Path(__file__).parents[2]
DATA_DIRECTORY = ROOT_DIRECTORY / "tests/data"
