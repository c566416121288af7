"""METEOR and SPICE, through the jars of the COCO caption toolkit. Its Python code is not run."""

import json
import os
import re
import shutil
import subprocess
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

import numpy as np

from aac_datasets.base.environment import check_extra_installed, expand_path
from aac_datasets.base.errors import DataError, MissingDataError, UsageError
from aac_datasets.base.manifests import load_manifest
from aac_datasets.metrics.bootstrap import FloatArray, PooledScore

_JAVA_VARIABLE = "AAC_DATASETS_JAVA_PATH"
_CORENLP_VARIABLE = "AAC_DATASETS_CORENLP"
# The jars format numbers in the JVM's locale, and decode text in its default encoding.
_JVM_OPTIONS = ("-Duser.language=en", "-Duser.country=US", "-Dfile.encoding=UTF-8")
_SELF_TEST_CAPTION = "a brown dog barks at a car"

_METEOR_HEAP = "2G"
_METEOR_SEPARATOR = "|||"
# METEOR's parameters for the English ranking task.
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75
_STAGE_WEIGHTS = np.array([1, 0.6, 0.8, 0.6])  # exact, stem, synonym, paraphrase
# Columns of a line of METEOR statistics. Each pair is (candidate, reference).
_WORDS, _FUNCTION_WORDS, _STAGES = slice(0, 2), slice(2, 4), slice(4, 20)
_CHUNKS, _MATCHED_WORDS, _COLUMN_COUNT = 20, slice(21, 23), 23

_SPICE_HEAP = "8G"
_SPICE_JAVA_VERSIONS = range(8, 14)


@dataclass(frozen=True)
class Java:
    """A `java` executable and its major version."""

    executable: str
    version: int

    def build_command(self, max_heap: str, *arguments: str | Path) -> list[str]:
        """Return a command line with the heap limit `max_heap`, such as "2G"."""
        return [self.executable, f"-Xmx{max_heap}", *_JVM_OPTIONS, *map(str, arguments)]


def find_java(metric: str) -> Java:
    """Find Java by `AAC_DATASETS_JAVA_PATH` or the PATH. `metric` is named in the error."""
    name = os.environ.get(_JAVA_VARIABLE) or "java"
    executable = shutil.which(expand_path(name).absolute() if os.sep in name else name)
    advice = f"Install Java, or set {_JAVA_VARIABLE} to its `java` executable."
    if executable is None:
        raise UsageError(f"{metric} needs Java, and {name!r} was not found. {advice}")
    result = subprocess.run([executable, "-version"], capture_output=True, check=False)
    version = re.search(rb'version "(?:1\.)?(\d+)', result.stderr + result.stdout)
    if result.returncode or version is None:
        raise UsageError(f"{metric} needs Java, and `{executable} -version` failed. {advice}")
    return Java(executable, int(version[1]))


def find_toolkit_file(metric: str, relative_path: str) -> Path:
    """Find `relative_path` in the installed pycocoevalcap. `metric` is named in the error."""
    check_extra_installed("java", metric, "pycocoevalcap")
    spec = find_spec("pycocoevalcap")
    for directory in (spec and spec.submodule_search_locations) or ():
        if (path := Path(directory, relative_path)).exists():
            return path
    raise MissingDataError(
        f"{metric} needs {relative_path}, which is missing from the installed pycocoevalcap. "
        "Run: pip install --force-reinstall --no-deps pycocoevalcap==1.2"
    )


class Meteor:
    """METEOR 1.5 for English. The jar aligns the captions, and its statistics are pooled here.

    The process stays alive between calls, because loading its paraphrase table takes seconds.
    """

    description = "meteor-1.5.jar"

    def __init__(self, java: Java) -> None:
        find_toolkit_file("METEOR", "meteor/data/paraphrase-en.gz")
        jar = find_toolkit_file("METEOR", f"meteor/{self.description}")
        options = "-", "-", "-stdio", "-l", "en", "-norm"
        self._command = java.build_command(_METEOR_HEAP, "-jar", jar, *options)
        self._lock = threading.Lock()
        self._aligner = _MeteorAligner(self._command)
        self([_SELF_TEST_CAPTION], [[_SELF_TEST_CAPTION]])

    def __call__(
        self, candidates: Sequence[str], references: Sequence[Sequence[str]]
    ) -> PooledScore:
        """Score one candidate per clip against that clip's `references`."""
        with self._lock:
            if self._aligner.process.poll() is not None:
                self._aligner = _MeteorAligner(self._command)
            try:
                statistics = np.array(list(map(self._aligner.align, candidates, references)))
            except BaseException:
                self._aligner.stop()  # an unread response would be attributed to the next request
                raise
        # A complete match in one chunk has no fragmentation penalty.
        is_complete = (statistics[:, _MATCHED_WORDS] == statistics[:, _WORDS]).all(axis=1)
        statistics[is_complete & (statistics[:, _CHUNKS] == 1), _CHUNKS] = 0
        return PooledScore(statistics, _score_meteor_statistics)


class _MeteorAligner:
    """A METEOR process in `-stdio` mode. It is killed when this object is garbage-collected."""

    def __init__(self, command: list[str]) -> None:
        self._stderr = TemporaryFile()  # noqa: SIM115
        self.process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=self._stderr)
        self.stop = weakref.finalize(self, _kill_process, self.process, self._stderr)

    def align(self, candidate: str, references: Sequence[str]) -> list[float]:
        """Return the statistics of `candidate` against the best of `references`."""
        fields = [text.replace(_METEOR_SEPARATOR, "") for text in ("SCORE", *references, candidate)]
        stdin, stdout, response = self.process.stdin, self.process.stdout, b""
        assert stdin and stdout  # noqa: PT018
        with suppress(BrokenPipeError, ValueError):
            stdin.write(f" {_METEOR_SEPARATOR} ".join(fields).encode(errors="replace") + b"\n")
            stdin.flush()
            response = stdout.readline()
            if len(statistics := list(map(float, response.split()))) == _COLUMN_COUNT:
                return statistics
        self._stderr.seek(0)
        raise _make_process_error("METEOR", response + self._stderr.read(), _METEOR_HEAP)


def _kill_process(process: "Popen[bytes]", stderr: IO[bytes]) -> None:
    with stderr, suppress(BrokenPipeError), process:
        process.kill()
    process.wait()


def _score_meteor_statistics(sums: FloatArray) -> FloatArray:
    stages = sums[..., _STAGES].reshape(*sums.shape[:-1], len(_STAGE_WEIGHTS), 2, 2)
    matches = np.einsum("...skt,s,k->...t", stages, _STAGE_WEIGHTS, [_DELTA, 1 - _DELTA])
    function_words = sums[..., _FUNCTION_WORDS]
    lengths = _DELTA * (sums[..., _WORDS] - function_words) + (1 - _DELTA) * function_words
    with np.errstate(divide="ignore", invalid="ignore"):  # without a match, the score is 0
        precision, recall = np.moveaxis(matches / lengths, -1, 0)
        f_mean = 1 / ((1 - _ALPHA) / precision + _ALPHA / recall)
        fragmentation = sums[..., _CHUNKS] / sums[..., _MATCHED_WORDS].mean(axis=-1)
        score: FloatArray = np.nan_to_num(f_mean * (1 - _GAMMA * fragmentation**_BETA))
    return score


class Spice:
    """SPICE 1.0. `command` is the result of `build_spice_command`."""

    description = "spice-1.0.jar"

    def __init__(self, command: tuple[str, ...]) -> None:
        self._command = command
        self._parse_cache = TemporaryDirectory(prefix="aac-spice-")
        if not self([_SELF_TEST_CAPTION], [[_SELF_TEST_CAPTION]]).total > 0:
            raise DataError("SPICE scores 0 for a caption against itself. Download its jars again.")

    def __call__(
        self, candidates: Sequence[str], references: Sequence[Sequence[str]]
    ) -> PooledScore:
        """Score one candidate per clip against that clip's `references`."""
        clips = [
            {"image_id": index, "test": candidate, "refs": list(captions)}
            for index, (candidate, captions) in enumerate(zip(candidates, references, strict=True))
        ]
        with TemporaryDirectory(prefix="aac-spice-") as directory:
            input_path, output_path = Path(directory, "in.json"), Path(directory, "out.json")
            input_path.write_text(json.dumps(clips), encoding="ascii")
            options = "-cache", self._parse_cache.name, "-out", output_path, "-subset", "-silent"
            result = subprocess.run(
                [*self._command, input_path, *options], capture_output=True, check=False
            )
            if result.returncode == 0:
                with suppress(FileNotFoundError, KeyError, TypeError, ValueError):
                    items = json.loads(output_path.read_bytes())
                    scores = {int(i["image_id"]): float(i["scores"]["All"]["f"]) for i in items}
                    return PooledScore.mean([scores[index] for index in range(len(clips))])
        raise _make_process_error("SPICE", result.stdout + result.stderr, _SPICE_HEAP)


def build_spice_command(java: Java) -> tuple[str, ...]:
    """Return the command that runs SPICE on `java`, or raise one error with all unmet needs."""
    jar = find_toolkit_file("SPICE", f"spice/{Spice.description}")
    corenlp, override = load_manifest("metrics")["corenlp"], os.environ.get(_CORENLP_VARIABLE)
    directory = expand_path(override) if override else jar.with_name("lib")
    corenlp_jars = [directory.absolute() / name for name in corenlp["jars"]]
    problems = []
    if java.version not in _SPICE_JAVA_VERSIONS:
        problems.append(
            f"SPICE runs on Java {_SPICE_JAVA_VERSIONS[0]} to {_SPICE_JAVA_VERSIONS[-1]}, and "
            f"{java.executable} is Java {java.version}. "
            f"Set {_JAVA_VARIABLE} to the `java` of a supported version."
        )
    if missing := [path.name for path in corenlp_jars if not path.is_file()]:
        problems.append(
            f"SPICE needs {' and '.join(missing)}, which {directory} does not contain. "
            f"Unzip {corenlp['url']} and set {_CORENLP_VARIABLE} to the extracted directory."
        )
    if problems:
        raise (MissingDataError if missing else UsageError)("\n".join(problems))
    # The jar's manifest lists its other dependencies.
    classpath = os.pathsep.join(map(str, [jar, *corenlp_jars]))
    return tuple(java.build_command(_SPICE_HEAP, "-cp", classpath, "edu.anu.spice.SpiceScorer"))


def _make_process_error(metric: str, output: bytes, max_heap: str) -> DataError:
    """Return an error that quotes the last lines of `output`, without the stack trace."""
    lines = output.decode(errors="replace").splitlines()
    message = " ".join([line for line in lines if line and not line[0].isspace()][-3:])[:500]
    return DataError(
        f"{metric}'s Java program failed: {message or 'it exited without output'}. "
        f"Check that its jars are intact and that {max_heap}B of memory is free."
    )
