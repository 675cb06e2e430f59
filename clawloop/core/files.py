"""Reading text in any common encoding, and writing files atomically and for their owner alone."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clawloop.core.errors import ConfigError, MissingFile, RunFailed

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700

_ENCODINGS = (
    *(
        "utf-8",
        "utf-8-sig",
        "utf-16",
        "utf-16-le",
        "utf-16-be",
        "utf-32",
        "cp874",
        "cp932",
        "cp949",
        "gb18030",
    ),
    *(
        "big5",
        "euc-jp",
        "koi8-r",
        "iso8859-2",
        "cp850",
        "cp866",
        "mac-roman",
        *(f"cp125{n}" for n in range(9)),
    ),
)
"""The encodings that spreadsheets and editors save in."""

log = logging.getLogger(__name__)


def expand_home(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on ~nobody)


def encoding_of(data: bytes) -> str | None:
    """Return the codec of some bytes, or None if they are not text."""
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):
            data.decode()
            return "utf-8"  # nearly every file, which is spared the 0.2 s that chardet takes to load
    import chardet

    return chardet.detect(data, include_encodings=_ENCODINGS, compat_names=False)["encoding"]


def decode(data: bytes, encoding: str | None = None) -> str:
    return data.decode(encoding or encoding_of(data) or "utf-8", errors="replace").removeprefix("\ufeff")


def read_text(path: Path, max_bytes: int, *, quiet: bool = False) -> str:
    """Return a file's text with its line ends unchanged. Warns of an encoding that may be a wrong guess."""
    with reading(path), path.open("rb") as file:
        too_big = os.fstat(file.fileno()).st_size > max_bytes
        data = b"" if too_big else file.read(max_bytes + 1)
    if too_big or len(data) > max_bytes:
        raise too_large(path, max_bytes)
    if (encoding := encoding_of(data)) is None or "\0" in (text := decode(data, encoding)):
        raise ConfigError(f"{path}: not a text file; save it as UTF-8 text")
    if not (encoding.startswith("utf") or quiet):
        log.warning(
            "%s is not UTF-8, and was read as %s. If that is wrong, save it as UTF-8.", path, encoding
        )
    return text


def too_large(source: object, max_bytes: int, *, unpacked: bool = False) -> ConfigError:
    limit = f"{max_bytes / 2**20:g} MiB{' once unpacked' if unpacked else ''}"
    return ConfigError(f"{source}: larger than the limit of {limit}; use a smaller file")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failed read into an error that names the file."""
    try:
        yield
    except FileNotFoundError:
        raise MissingFile(f"{path}: no such file; check the path") from None
    except OSError as error:
        raise ConfigError(
            f"{path}: cannot be read ({error.strerror or error}); name a readable file"
        ) from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write, such as on a full disk, into an error that ends the run."""
    try:
        yield
    except OSError as error:
        raise RunFailed(f"cannot write {path}: {error.strerror}; make room or fix its access") from error


def open_private(path: str | Path, flags: int) -> int:
    """Open a file that only its owner can access, whatever the umask. An `opener` for `open`."""
    descriptor = os.open(path, flags, PRIVATE_FILE)
    _restrict(Path(path), PRIVATE_FILE)
    return descriptor


def make_private_folder(path: Path, ours: Collection[str] = ()) -> None:
    """Make a folder that only its owner can enter.

    A folder that holds names other than `ours` keeps its mode, since it may be shared or a project's.
    """
    path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    if all(child.name in ours for child in path.iterdir()):
        _restrict(path, PRIVATE_FOLDER)


def _restrict(path: Path, mode: int) -> None:
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


def check_replaceable(path: Path, *signs: bytes) -> None:
    """Raise `ConfigError` if `path` exists and lacks any of the `signs` that clawloop wrote it."""
    if os.path.lexists(path):
        with reading(path):
            content = path.read_bytes() if path.is_file() else b""
        if not all(sign in content for sign in signs):
            raise ConfigError(f"{path} exists, and clawloop did not write it; move it, or write elsewhere")


def write_atomically(path: Path, chunks: Iterable[bytes], *, private: bool = True) -> None:
    """Replace a file whole or not at all. Unless it is `private`, the umask gives its mode."""
    temporary = path.with_name(f".{path.name}.tmp")
    with writing(path):
        try:
            with open(temporary, "wb", opener=open_private if private else None) as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
