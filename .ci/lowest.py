"""Print each dependency at the lowest version that pyproject.toml allows, as arguments for pip."""

import tomllib
from pathlib import Path

for requirement in tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]:
    if ">=" in requirement:
        print(requirement.replace(">=", "=="))
