"""Finds programs on PATH, or else installs them once into the user's cache."""

import asyncio
import re
import shutil
import subprocess
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from rich.console import Console

from stream_rita.core.errors import RitaError
from stream_rita.local.workspace import Command, Workspace

KAFKA_VERSION = "4.4.0"
KAFKA_LOGGER = "org.slf4j:slf4j-simple:1.7.36"
OLDEST_JAVA = 17
JDK = "openjdk=21"

COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
POM = """\
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>local</groupId><artifactId>jars</artifactId><version>1</version>
  <dependencies>{}</dependencies>
</project>
"""
DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"


def program(name: str, package: str, *companions: str) -> Path:
    """The program `name` from PATH, or else from conda-forge's `package`, installed with `companions`."""
    found = shutil.which(name)
    return Path(found).absolute() if found else _from_conda_forge(name, package, *companions)


def java() -> Path:
    """A Java that can run Kafka. The one on PATH may be too old or, on macOS, a stub."""
    found = program("java", JDK)
    version = _java_property(found, "java.specification.version")
    return found if version.isdigit() and int(version) >= OLDEST_JAVA else _from_conda_forge("java", JDK)


def kafka_jars() -> Path:
    """The directory that holds Kafka's jars."""
    return maven_jars(f"kafka-{KAFKA_VERSION}", f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", KAFKA_LOGGER)


def maven_jars(name: str, *artifacts: str) -> Path:
    """The cache directory `name`, with these artifacts (`group:artifact:version`) and all that they need."""

    def download(target: Path) -> None:
        maven = program("mvn", "maven", JDK)
        dependencies = "".join(DEPENDENCY.format(*artifact.split(":")) for artifact in artifacts)
        with closing(Workspace()) as workspace:
            (workspace.directory / "pom.xml").write_text(POM.format(dependencies))
            command = [str(maven), "--batch-mode", "--quiet", COPY_JARS, f"-DoutputDirectory={target}"]
            if workspace.spawn(command, {"JAVA_HOME": _java_property(java(), "java.home")}).wait():
                raise workspace.failure(
                    f"Maven could not download {name}. Check the network, "
                    "and any proxy or mirror in ~/.m2/settings.xml, then try again."
                )

    return install_once(name, download)


def install_once(name: str, install: Callable[[Path], None]) -> Path:
    """The cache directory `name`, filled by `install` unless an earlier call finished the job.

    Conda packages hold their own absolute path, so the directory cannot be renamed into place.
    A marker file, written last, shows that it is complete.
    """
    target = _cache() / name
    marker = target / ".installed"
    if marker.exists():
        return target
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(f"Installing {name} into {target} (first run only)")
    try:
        with console.status("Downloading"), FileLock(_cache() / f"{name}.lock"):
            if not marker.exists():
                shutil.rmtree(target, ignore_errors=True)
                target.mkdir()
                install(target)
                marker.touch()
    except OSError as error:
        raise RitaError(
            f"Could not install {name}: {error}. "
            f"Make {_cache()} writable, with room to spare, or set XDG_CACHE_HOME to another directory."
        ) from error
    return target


def _cache() -> Path:
    return user_cache_path("stream-rita").absolute()


def _from_conda_forge(name: str, package: str, *companions: str) -> Path:
    async def install(prefix: Path) -> None:
        import rattler  # Slow to load, and needed only once.

        downloads = _cache() / "downloads"
        try:
            records = await rattler.solve(
                ["conda-forge"],
                [package, *companions],
                gateway=rattler.Gateway(cache_dir=downloads / "repodata"),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
        except Exception as error:  # Rattler's errors share no base class.
            raise RitaError(
                f"Could not install {package} from conda-forge: {str(error).strip()}\n"
                f"Check the network and try again, or install {name} yourself and put it on PATH."
            ) from error

    prefix = install_once(re.sub(r"[^\w.]+", "-", package), lambda prefix: asyncio.run(install(prefix)))
    path = prefix / "bin" / name
    if not path.exists():
        raise RitaError(f"{path} is missing. Delete {prefix} and try again, or put {name} on PATH.")
    return path


def _java_property(java: Path, key: str) -> str:
    """A system property of this Java, or nothing if it does not run."""
    command: Command = [java, "-XshowSettings:properties", "-version"]
    try:
        report = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError:
        return ""
    match = re.search(rf"{re.escape(key)} = (.*)", report.stderr)
    return match[1] if match else ""
