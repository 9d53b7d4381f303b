"""Keeping files safe: whole writes, locks, setting aside, change checks, retries and secrets.

Every layer uses this module, so it imports its libraries only when they are needed.
"""

import errno
import glob
import hashlib
import itertools
import logging
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import unquote

from lightning_collate.errors import InputError

if TYPE_CHECKING:
    from upath import UPath

log = logging.getLogger(__name__)

AnyPath: TypeAlias = "Path | UPath"
Result = TypeVar("Result")

# Paths


def as_path(name: Any) -> AnyPath:
    """A `Path`, or for a URL such as `s3://bucket/run` an object with the same methods."""
    text = str(name).removeprefix("file://")
    if "://" not in text:
        return Path(text).expanduser()
    from upath import UPath

    try:
        remote = name if isinstance(name, UPath) else UPath(text)
        remote.fs.invalidate_cache()  # Another job may have written there since the last listing.
    except (ImportError, ValueError) as error:
        raise InputError(hide_secrets(f"cannot open {name}: {error}")) from None
    return remote


BUCKET_PROTOCOLS = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")


def make_folder(folder: AnyPath) -> None:
    """Makes the folder and its parents, but never a bucket: a missing one is mistyped."""
    with _writing_to(folder):
        if isinstance(folder, Path) or folder.protocol not in BUCKET_PROTOCOLS:
            folder.mkdir(parents=True, exist_ok=True)
            return
        # Object stores have no folders, and their `mkdir` would create the bucket.
        bucket = folder.path.partition("/")[0]
        try:
            folder.fs.ls(folder.path)
        except FileNotFoundError:
            if not folder.fs.exists(bucket):
                raise FileNotFoundError(f"there is no bucket {bucket}") from None


def entries(folder: AnyPath) -> list[Any]:
    """What a folder holds, if it exists. A URL's `glob` would take its own name for a pattern."""
    return list(folder.iterdir()) if folder.is_dir() else []


def remove(*paths: AnyPath) -> None:
    """Removes files or folders, if they exist."""
    for path in paths:
        if not isinstance(path, Path):
            with suppress(FileNotFoundError):
                for file in path.fs.find(path.path):  # `rm` would take `[3,1]` for a pattern.
                    path.fs.rm_file(file)
                if path.is_dir():
                    path.fs.rm(path.path, recursive=True)
        elif path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


# Whole writes

NO_ROOM_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
FULL_DISK_BYTES = 2**16


@contextmanager
def write_whole(
    path: AnyPath, mode: str = "wb", *, newline: str | None = None, **options: Any
) -> Iterator[IO[Any]]:
    """Gives an open file, which replaces `path` only if the block ends well. Text is UTF-8.

    The options are those of `draft_of`, and apply to local files.
    """
    text: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": newline}
    if not isinstance(path, Path):
        with _remote_draft_of(path) as remote, remote.open(mode, **text) as file:
            yield file
    elif path.is_char_device() or path.is_fifo():  # A rename would replace /dev/stdout itself.
        with blaming_disk(path, path), path.open(mode, **text) as file:
            yield file
    else:
        with draft_of(path, **options) as draft, draft.open(mode, **text) as file:
            yield file


def write_text(path: AnyPath, text: str, **options: Any) -> None:
    with write_whole(path, "w", **options) as file:
        file.write(text)


def copy_whole(source: AnyPath, target: AnyPath, **options: Any) -> None:
    """Copies a file, or a local folder."""
    if isinstance(source, Path) and isinstance(target, Path) and source.is_dir():
        with draft_of(target, folder=True, **options) as draft:
            shutil.copytree(source, draft, dirs_exist_ok=True)
    else:
        with source.open("rb") as content, write_whole(target, **options) as file:
            shutil.copyfileobj(content, file)


@contextmanager
def draft_of(
    path: Path,
    *,
    folder: bool = False,
    permissions: int | None = None,
    locked: bool = False,
    sync: bool = True,
) -> Iterator[Path]:
    """Gives a path to write at, which replaces the local `path` only if the block ends well.

    A failed write raises an `InputError` that names `path`. Other errors pass unchanged.

    Args:
        path: The file or folder to write. A symbolic link is followed.
        folder: The draft is an empty folder. It replaces an earlier folder with all that is in it.
        permissions: The widest mode to give it, such as 0o600. Without it, `path` keeps its mode.
        locked: The caller holds a lock on `path`, so a killed writer's draft is cleared away.
        sync: Waits until the bytes are on the disk, so that they outlast a power cut.
    """
    target = Path(os.path.realpath(path))
    holder = draft_folder(target, locked=locked)
    draft = holder / target.name
    try:
        with _writing_to(path):
            remove(holder)
            target.parent.mkdir(parents=True, exist_ok=True)
            holder.mkdir(0o700)  # Nobody else can read the draft before it has its mode.
            if folder:
                draft.mkdir()
        with blaming_disk(path, holder):
            yield draft
        with _writing_to(path):
            if sync:
                _sync(draft)
            _set_mode(draft, target, permissions)
            put_in_place(draft, target)
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def draft_folder(path: Path, *, locked: bool) -> Path:
    """The hidden folder beside `path` in which it is drafted."""
    unique = _digest(path.name) if locked else os.urandom(8).hex()
    return path.with_name(f".{path.name[:40]}.{unique}.draft")


def put_in_place(draft: Path, path: Path) -> None:
    """Renames a draft that lies in its `draft_folder`, where it leaves an earlier folder."""
    if not (draft.is_dir() and path.exists()):
        draft.replace(path)
        return
    earlier = path.rename(draft.with_name(f"{draft.name}.earlier"))  # A rename cannot replace it.
    try:
        draft.rename(path)
    except BaseException:
        earlier.rename(path)
        raise


@contextmanager
def _remote_draft_of(path: "UPath") -> Iterator["UPath"]:
    draft = path.with_name(f".{path.name}.draft")
    make_folder(path.parent)
    try:
        with _writing_to(path):
            yield draft
            _move_remote(draft, path)
    except BaseException:
        with suppress(Exception):
            remove(draft)
        raise


def _move_remote(source: "UPath", target: "UPath") -> None:
    """fsspec's `mv` would take a name such as `sizes=[3,1]` for a pattern."""
    if not glob.has_magic(source.path + target.path):
        source.fs.mv(source.path, target.path, recursive=source.is_dir())
        return
    for file in source.fs.find(source.path):
        source.fs.cp_file(file, target.path + file.removeprefix(source.path))
    remove(source)


def _sync(draft: Path) -> None:
    for file in (draft, *draft.rglob("*")):
        if file.is_file() and os.access(file, os.W_OK):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())


def _set_mode(draft: Path, target: Path, permissions: int | None) -> None:
    if permissions is not None:
        for each in (draft, *draft.rglob("*")):
            # Whoever may read the files may enter their folders.
            widest = permissions | (permissions & 0o444) >> 2 | 0o7700
            _change_mode(each, each.stat().st_mode & widest)
    elif target.exists() and target.is_dir() == draft.is_dir():
        _change_mode(draft, target.stat().st_mode)


def _change_mode(path: Path, mode: int) -> None:
    # Some mounts have one fixed mode, and refuse even a change to that mode.
    if path.stat().st_mode != mode:
        path.chmod(stat.S_IMODE(mode))


@contextmanager
def _writing_to(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each file system has errors of its own.
        cause = next((each for each in _causes(error) if isinstance(each, OSError)), error)
        raise cannot_write(path, cause) from error


@contextmanager
def blaming_disk(path: Path, draft: Path) -> Iterator[None]:
    """Tells a failed write of the draft from any other error of the caller's code."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        for cause in _causes(error):  # torch reports a failed write as a RuntimeError.
            if not isinstance(cause, OSError):
                continue
            if isinstance(cause.filename, str | Path):
                is_ours = Path(cause.filename).is_relative_to(draft)
            else:
                is_ours = cause.errno in NO_ROOM_ERRORS
            if is_ours:
                raise cannot_write(path, cause) from error
        # Libraries that write from C give no error number.
        if draft.is_dir() and shutil.disk_usage(draft).free < FULL_DISK_BYTES:
            raise cannot_write(path, os.strerror(errno.ENOSPC)) from error
        raise


def cannot_write(path: AnyPath, cause: object) -> InputError:
    reason = getattr(cause, "strerror", None) or " ".join(str(cause).split())
    return InputError(hide_secrets(f"cannot write {path}: {reason}"))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


# Locks


class Lock:
    """A lock on a file. It dies with its process, and a forked child never holds it.

    A remote store has no such locks, so a URL is locked against this machine's processes only.
    """

    def __init__(self, file: AnyPath) -> None:
        from filelock import FileLock

        if not isinstance(file, Path):
            name = _digest(hide_secrets(str(file)))
            file = Path(tempfile.gettempdir(), f"lightning_collate.{name}.lock")
        self._file = file
        self._lock = FileLock(file, thread_local=False)

    def acquire(self, seconds: float | None = 0) -> bool:
        """Whether it got the lock within that time. `None` waits for as long as it takes."""
        from filelock import Timeout

        with _writing_to(self._file):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire(timeout=-1 if seconds is None else seconds)
            except Timeout:
                return False
        return True

    def release(self) -> None:
        self._lock.release(force=True)

    def __enter__(self) -> "Lock":
        if not self._lock.is_locked:
            self.acquire(None)
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def locked(
    file: AnyPath, on_wait: Callable[[], object] | None = None, seconds: float = 5
) -> AbstractContextManager[Lock]:
    """Waits for the lock, for use in `with`. It calls `on_wait` if that takes over `seconds`."""
    lock = Lock(file)
    if not lock.acquire(seconds) and on_wait:
        on_wait()
    return lock


def is_locked(file: AnyPath) -> bool:
    if isinstance(file, Path) and not file.exists():
        return False
    lock = Lock(file)
    is_free = lock.acquire()
    lock.release()
    return not is_free


# Setting aside


def set_aside(paths: Iterable[AnyPath], root: AnyPath, stem: AnyPath) -> "AnyPath | None":
    """Moves those of `paths` that exist into one new folder, `<stem>.1` or the next free one.

    They lie there as they did beneath `root`. Returns that folder, or `None` if nothing was moved.
    """
    present: list[Any] = [path for path in paths if path.exists()]
    if not present:
        return None
    numbered = (stem.with_name(f"{stem.name}.{number}") for number in itertools.count(1))
    folder = next(name for name in numbered if not name.exists())
    for path in present:
        target: Any = folder.joinpath(*path.parts[len(root.parts) :])
        make_folder(target.parent)
        with _writing_to(target):
            if isinstance(path, Path):
                shutil.move(path, target)
            else:
                _move_remote(path, target)
    return folder


# Has this file changed?

TIMESTAMP_TICK_NS = 2 * 10**9  # The coarsest clock of common file systems.


class Stamp(NamedTuple):
    """Differs after any write to a local file, provided that the earlier stamp had settled."""

    size: int
    modified_ns: int
    changed_ns: int  # Unlike the time of modification, no program can set this one back.


def stamp_of(file: "str | os.PathLike[str] | os.stat_result") -> Stamp:
    status = file if isinstance(file, os.stat_result) else os.stat(file)
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def has_settled(changed_ns: int) -> bool:
    """A second write within one tick of the clock would leave the stamp as it is."""
    return time.time_ns() - changed_ns > TIMESTAMP_TICK_NS


def file_digest(file: "str | os.PathLike[str]") -> str:
    with open(file, "rb") as stream:
        return hashlib.file_digest(stream, "blake2b").hexdigest()[:32]


# Retries

TIMEOUT_SECONDS = 60  # without a byte
RETRY_SECONDS: tuple[float, ...] = (0, 0.5, 1, 2, 4, 8, 16)
NETWORK_PACKAGES = ("aiohttp", "botocore", "http", "obstore", "paramiko", "requests", "urllib")
LASTING_ERRORS = (
    FileNotFoundError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    ValueError,
)


def retried(request: Callable[[], Result], name: str) -> Result:
    """The result of `request`, which reads the file or URL `name`, and is repeated if need be."""
    failures = 0
    while True:
        try:
            return request()
        except Exception as error:  # Each file system has errors of its own.
            pause_or_raise(error, failures, name)
            failures += 1


def pause_or_raise(error: Exception, failures: int, name: str) -> None:
    """Waits if another try may work, else raises an `InputError`. `failures` are earlier ones."""
    if isinstance(error, InputError):
        raise error
    may_pass = _may_pass(error, is_remote="://" in name)
    name = hide_secrets(name)
    reason = hide_secrets(f"{type(error).__name__}: {' '.join(str(error).split())}")
    if may_pass and failures < len(RETRY_SECONDS):
        log.warning("Reading %s again after %.200s", name, reason)
        time.sleep(RETRY_SECONDS[failures])
        return
    tries = f" in {failures + 1} tries" if failures else ""
    # A traceback would print the causes as they are.
    has_secret = any(hide_secrets(str(each)) != str(each) for each in _causes(error))
    raise InputError(f"{name} could not be read{tries}: {reason:.500}") from (
        None if has_secret else error
    )


def _may_pass(error: BaseException, is_remote: bool) -> bool:
    """Libraries wrap their errors: fsspec raises any fault of HTTP as `FileNotFoundError`."""
    causes = list(_causes(error))
    for cause in causes:
        if (status := http_status(cause)) is not None and status >= 400:
            return status in (408, 429) or status >= 500 and status != 501
        if "Credential" in type(cause).__name__:
            return False
    return any(_is_network_fault(cause, is_remote) for cause in causes)


def _is_network_fault(error: BaseException, is_remote: bool) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    if isinstance(error, LASTING_ERRORS):
        return False
    # A connection that is dropped looks like a file that ends early.
    is_cut_short = is_remote and isinstance(error, OSError | EOFError)
    return is_cut_short or type(error).__module__.startswith(NETWORK_PACKAGES)


def http_status(error: BaseException | None) -> int | None:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None


# Secrets

HIDDEN = "***"
SECRET_KEY = re.compile(
    r"(^|_)(secrets?|password|passwd|pwd|passphrase|credentials?|authorization|cookies?)(_|$)"
    r"|^(token|auth|connection_string)$"
    r"|(^|_)(api|access|account|auth|bearer|comet|github|gitlab|hf|hub|huggingface|mlflow|neptune"
    r"|private|refresh|sas|secret|security|session|tracking|wandb)_?(key|token)(_id)?$"
)
SECRET_PARAMETER = re.compile(
    r"(^|_)(sig|sign|hmac|jwt|pass|pw|auth|otp|ticket|session|sessionid|rlkey|resourcekey)$"
    r"|(signature|token|secret|password|apikey)$|^x_(amz|goog|oss)_"
)
# These come with a signature and change with it: expiry, scope, and who signed.
SIGNING_PARAMETER = re.compile(
    r"exp|expir\w+|policy|nonce|key_pair_id|\w*access(_key)?_id|x_id|response_\w+|oauth_\w+"
    r"|s(v|s|rt|p|e|t|pr|r|ip|i|dd|es|aoid|uoid|cid|k(oid|tid|t|e|s|v))|rsc[cdelt]"  # Azure
)
# In these, what stands before the @ names a container or a repository.
PROTOCOLS_WITHOUT_LOGIN = ("abfs", "abfss", "az", "wasb", "wasbs", "oci", "github", "git", "file")
LOGIN = re.compile(
    r"""(?<![a-z0-9+])(?P<protocol>[a-z][a-z0-9+]*)://
    (?: [^\s/:?,\[]* : (?!\d*/|:) (?:(?!://)\S)*?  # A password may hold any mark, but is no port.
      | [^\s/?\#,]* )
    @ (?![^\s/,=]*@)""",
    re.IGNORECASE | re.VERBOSE,
)
# Errors of HTTP libraries show a query without its host, so this asks for none.
QUERY = re.compile(r"""(?<=\S[?#])(?:(?!::|,\w+://)[^\s"'<>#])+""")
OVERRIDE = re.compile(r"""(?<![^\s"'\[{,])([+~]*[\w.-]+)=("[^"]*"|'[^']*'|\S+)""")


def hide_secrets(value: Any) -> Any:
    """Text, or nested dicts, lists and tuples, with `***` for each login, signature and token.

    Two signed URLs of the same data give the same text. What selects the data stays.

    >>> hide_secrets("zip://a.csv::https://me:pass@host/d.zip?sig=abc&id=3&se=2030")
    'zip://a.csv::https://***@host/d.zip?id=3&***'
    >>> hide_secrets({"api_key": "abc", "pad_token": "<pad>", "overrides": ["+model.token=abc"]})
    {'api_key': '***', 'pad_token': '<pad>', 'overrides': ['+model.token=***']}
    """
    if isinstance(value, str):
        text = QUERY.sub(_hide_in_query, LOGIN.sub(_hide_login, value))
        return OVERRIDE.sub(_hide_override, text)
    if isinstance(value, Mapping):
        secret = {key for key in value if is_secret_key(key)}
        if "secret" in value:
            secret.add("key")  # s3fs calls its login `key` and `secret`.
        return {
            hide_secrets(key): HIDDEN if key in secret and _is_given(item) else hide_secrets(item)
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(map(hide_secrets, value))
    return value


def is_secret_key(key: object) -> bool:
    """Whether an option of this name, which may be dotted, holds a secret."""
    return bool(SECRET_KEY.search(_snake_case(str(key).rpartition(".")[2])))


def _is_given(value: object) -> bool:
    return value is not None and not isinstance(value, bool) and value != ""


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+", "_", name).strip("_").lower()


def _hide_login(login: re.Match[str]) -> str:
    if login["protocol"].lower() in PROTOCOLS_WITHOUT_LOGIN:
        return login[0]
    return f"{login['protocol']}://{HIDDEN}@"


def _hide_override(override: re.Match[str]) -> str:
    name, value = override.groups()
    if is_secret_key(name) and value.lower() not in ("true", "false", "null", "none"):
        return f"{name}={HIDDEN}"
    return override[0]


def _hide_in_query(match: re.Match[str]) -> str:
    query = match[0].rstrip(".,:;)]}")  # These belong to the sentence around the URL.
    parameters = [(_snake_case(unquote(each.partition("=")[0])), each) for each in query.split("&")]
    if not any(_is_secret_parameter(*parameter) for parameter in parameters):
        return (
            "&".join(_hide_in_nested_url(each) for _, each in parameters) + match[0][len(query) :]
        )
    kept = [
        _hide_in_nested_url(each)
        for name, each in parameters
        if not (_is_secret_parameter(name, each) or SIGNING_PARAMETER.fullmatch(name))
    ]
    return "&".join([*kept, HIDDEN]) + match[0][len(query) :]


def _is_secret_parameter(name: str, parameter: str) -> bool:
    value = parameter.partition("=")[2]
    if name == "key":  # It is an API key on some servers, and a file's name on others.
        return not re.search(r"\.\w{1,8}$", value)
    if name == "code":
        return len(value) >= 20
    return bool(value and (SECRET_KEY.search(name) or SECRET_PARAMETER.search(name)))


def _hide_in_nested_url(parameter: str) -> str:
    name, _, value = parameter.partition("=")
    plain = unquote(value)
    hidden = hide_secrets(plain)
    return parameter if hidden == plain else f"{name}={hidden}"
