"""The package as users get it: a wheel, in a new environment outside the checkout.

To be fast and offline, the environment links to this one's copies of the dependencies. It gets
only those that the wheel declares, and no extra.
"""

import os
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[2]


class Installation:
    def __init__(self, directory):
        self.directory = directory
        # Built from the source distribution, which checks that it is complete too.
        _run(
            sys.executable,
            "-m",
            "build",
            "--no-isolation",
            "--outdir",
            directory / "dist",
            CHECKOUT,
        )
        _run(sys.executable, "-m", "venv", "--without-pip", directory)
        (self.wheel,) = directory.glob("dist/*.whl")
        pip = [sys.executable, "-m", "pip", "--python", directory / "bin/python"]
        _run(*pip, "install", "--no-deps", "--no-index", self.wheel)
        (site_packages,) = directory.glob("lib/python*/site-packages")
        (self.distribution,) = metadata.distributions(path=[str(site_packages)])
        for name, path in _list_required_files(self.distribution, "", set()).items():
            (site_packages / name).symlink_to(path)

    def run(self, program, *arguments, cwd, system_programs=True):
        """Return its stdout. No program of the development environment is on its PATH.

        Without `system_programs`, PATH holds only this installation's own programs.
        """
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        path = [part for part in os.get_exec_path() if Path(part) != Path(sys.executable).parent]
        environment["PATH"] = os.pathsep.join(
            path if system_programs else [str(self.directory / "bin")]
        )
        return _run(self.directory / "bin" / program, *arguments, cwd=cwd, env=environment)


@cache
def get_installation(base):
    return Installation(base / "installed")


def _list_required_files(distribution, extra, seen):
    """Return the top-level files and directories of a distribution's dependencies, by name."""
    files = {}
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        dependency = metadata.distribution(requirement.name)
        for dependency_extra in ("", *requirement.extras):
            if (dependency.name, dependency_extra) not in seen:
                seen.add((dependency.name, dependency_extra))
                names = {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}
                files |= {name: dependency.locate_file(name) for name in names}
                files |= _list_required_files(dependency, dependency_extra, seen)
    return files


def _run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
