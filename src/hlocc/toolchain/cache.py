"""A store of checksummed byte strings, in memory and on disk, shared by threads, processes and hosts.

An entry is one file, renamed into place. Its modification time is its last use. Whoever builds an entry
locks one byte of the folder's lock file; the system frees that lock when its holder dies.

Entries are machine code, so the folder, its subfolders and each file are used only if nobody else can write them.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import stat
import threading
import time
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from hlocc import config
from hlocc.toolchain.messages import reserve_standard_descriptors

MEMORY_LIMIT = 256 << 20
_ABANDONED_SECONDS = 3600
_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{32}\.tmp)?")
_MAGIC = b"hlocc cache entry\n"  # tells an entry from someone's file with a similar name
_LOCK_FILE = "hlocc-cache.lock"


class CacheStats(NamedTuple):
    folder: Path
    entries: int
    size: int
    limit: int


def cache_key(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


class _Untrusted(OSError):
    """Someone else could have written a file or folder. The message says who."""


class Cache:
    """The store in one folder.

    Keys come from `cache_key`. Trouble with the disk costs one warning, and never raises.
    """

    def __init__(
        self, folder: Path, disk_limit: int = config.CACHE_SIZE.default, memory_limit: int = MEMORY_LIMIT
    ):
        self.folder = folder
        self.disk_limit = disk_limit
        self.is_shared = False  # with the folder's owner and group
        self._memory_limit = memory_limit
        self._memory: OrderedDict[str, bytes] = OrderedDict()
        self._memory_size = 0
        self._mutex = threading.RLock()
        self._claimed: set[str] = set()
        self._lock_file: int | None = None
        self._warned = False

    def get(self, key: str) -> bytes | None:
        with self._mutex:
            if key in self._memory:
                self._memory.move_to_end(key)
                return self._memory[key]
        value = self._read(key) if self.disk_limit else None
        if value is not None:
            self._remember(key, value)
        return value

    def put(self, key: str, value: bytes) -> None:
        self._remember(key, value)
        if len(value) < self.disk_limit:
            try:
                self._write(key, value)
            except OSError as error:
                self._warn(error)

    def claim(self, key: str) -> bool:
        """Takes the right to build an entry, unless another thread or process has it. Never waits."""
        with self._mutex:
            if key in self._claimed or not self._lock(key, fcntl.LOCK_EX | fcntl.LOCK_NB):
                return False
            self._claimed.add(key)
            return True

    def release(self, key: str) -> None:
        with self._mutex:
            if key in self._claimed:
                self._claimed.remove(key)
                self._lock(key, fcntl.LOCK_UN)

    def stats(self) -> CacheStats:
        sizes = [status.st_size for path, status in self._files() if not path.endswith(".tmp")]
        return CacheStats(self.folder, len(sizes), sum(sizes), self.disk_limit)

    def prune(self, limit: int | None = None) -> int:
        """Removes the least recently used entries until the rest fit. Returns how many went."""
        limit = self.disk_limit if limit is None else limit
        total = removed = 0
        full = False
        for path, status in sorted(self._files(), key=lambda file: -file[1].st_mtime_ns):
            if path.endswith(".tmp"):
                if not limit or time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    _remove(path)
            elif full := full or total + status.st_size > limit:
                removed += _remove(path)
            else:
                total += status.st_size
        if removed or total or self._lock_file is not None:
            with contextlib.suppress(OSError), self._mutex:
                os.pwrite(self._open_lock_file(), total.to_bytes(8, "little"), 0)
        return removed

    def clear(self) -> int:
        with self._mutex:
            self._memory.clear()
            self._memory_size = 0
        return self.prune(0)

    def _remember(self, key: str, value: bytes) -> None:
        if len(value) > self._memory_limit:
            return
        with self._mutex:
            self._memory_size += len(value) - len(self._memory.pop(key, b""))
            self._memory[key] = value
            while self._memory_size > self._memory_limit:
                self._memory_size -= len(self._memory.popitem(last=False)[1])

    def _require_trust(self, path: str | Path, status: os.stat_result) -> None:
        if stat.S_ISLNK(status.st_mode):
            raise _Untrusted(f"{path} is a symbolic link")
        if status.st_mode & stat.S_IWOTH:
            raise _Untrusted(f"anyone can write {path}")
        if not self.is_shared and status.st_uid != os.geteuid():
            raise _Untrusted(f"another user owns {path}")
        if not self.is_shared and status.st_mode & stat.S_IWGRP:
            raise _Untrusted(f"a group can write {path}")

    @property
    def _file_mode(self) -> int:
        return 0o660 if self.is_shared else 0o600

    def _make_folder(self, path: Path) -> None:
        """Creates a folder for the user alone, or for the group of a shared cache, whatever the umask."""
        with contextlib.suppress(FileExistsError):
            path.mkdir(mode=0o700, parents=True)
            if self.is_shared:
                path.chmod(stat.S_ISGID | 0o770)

    def _shard(self, digit: str, create: bool = False) -> Path:
        """The subfolder for keys that start with `digit`. Raises OSError if it is absent or untrusted."""
        self._require_trust(self.folder, self.folder.stat())
        shard = self.folder / f"hlocc-{digit}"
        if create:
            self._make_folder(shard)
        self._require_trust(shard, shard.lstat())
        return shard

    @contextlib.contextmanager
    def _open_entry(self, path: str | Path) -> Iterator[BinaryIO]:
        """Checks the file that was opened and not its name, which could be given to another meanwhile."""
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            self._require_trust(path, os.fstat(file.fileno()))
            yield file

    def _read(self, key: str) -> bytes | None:
        try:
            path = self._shard(key[0]) / key
            with self._open_entry(path) as file:
                header, value = file.read(len(_MAGIC) + len(key)), file.read()
        except OSError as error:
            if isinstance(error, _Untrusted):
                self._warn(error)
            return None
        if header != _header(key, value):
            _remove(path)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return value

    def _write(self, key: str, value: bytes) -> None:
        data = _header(key, value) + value
        with self._mutex:
            lock_file = self._open_lock_file()
        path = self._shard(key[0], create=True) / key
        if not _write_unnamed(path, data, self._file_mode):
            _write_and_rename(path, data, self._file_mode)
        with self._mutex:
            # A running total spares a scan of the folder. A race leaves it a little low.
            total = int.from_bytes(os.pread(lock_file, 8, 0), "little") + len(data)
            os.pwrite(lock_file, min(total, 1 << 62).to_bytes(8, "little"), 0)
        if total > self.disk_limit:
            self.prune(self.disk_limit * 4 // 5)

    def _open_lock_file(self) -> int:
        """The lock file's descriptor. It stays open, since closing any would free all of the process's locks."""
        if self._lock_file is None or not os.fstat(self._lock_file).st_nlink:
            self._make_folder(self.folder)
            self._require_trust(self.folder, self.folder.stat())
            reserve_standard_descriptors()
            path = self.folder / _LOCK_FILE
            try:
                self._lock_file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, self._file_mode)
                os.fchmod(self._lock_file, self._file_mode)
            except FileExistsError:
                self._require_trust(path, path.lstat())
                self._lock_file = os.open(path, os.O_RDWR | os.O_NOFOLLOW)
        return self._lock_file

    def _lock(self, key: str, operation: int) -> bool:
        """Locks or unlocks an entry's byte.

        False only if another process holds it: without working locks, everyone builds.
        """
        if not self.disk_limit:
            return True
        try:
            lock_file = self._open_lock_file()
        except OSError as error:
            self._warn(error)
            return True
        try:
            fcntl.lockf(lock_file, operation, 1, 8 + int(key[:15], 16))
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        """The cache's own files. The folder may hold others, which are never touched."""
        for digit in "0123456789abcdef":
            try:
                entries = list(os.scandir(self._shard(digit)))
            except OSError as error:
                if isinstance(error, _Untrusted):
                    self._warn(error)
                continue
            for entry in entries:
                if _OWN_FILE.fullmatch(entry.name):
                    with contextlib.suppress(OSError), self._open_entry(entry.path) as file:
                        if file.read(len(_MAGIC)) == _MAGIC:
                            yield entry.path, entry.stat()

    def _warn(self, error: OSError) -> None:
        with self._mutex:
            warned, self._warned = self._warned, True
        if warned:
            return
        if isinstance(error, _Untrusted):
            message = (
                f"hlocc's cache holds machine code, and {error}, so that is not used. Make it yours alone "
                "(chmod go-w), or set HLOCC_CACHE_SHARED=1 to trust its owner and group."
            )
        else:
            message = (
                f"hlocc cannot write to its cache in {self.folder} ({error.strerror}), so later runs will "
                "compile again."
            )
        warnings.warn(f"{message} HLOCC_CACHE_DIR moves the cache.", stacklevel=2)

    def _reset_after_fork(self) -> None:
        self._mutex = threading.RLock()
        self._claimed = set()


def _header(key: str, value: bytes) -> bytes:
    return _MAGIC + cache_key(key, value).encode()


def _write_unnamed(path: Path, data: bytes, mode: int) -> bool:
    """Where the system can, writes a file that has no name until it is whole, so a kill leaves nothing."""
    try:
        with open(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            # A directory descriptor makes Python call linkat, which follows the link. Its value is ignored.
            os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except (OSError, AttributeError):
        return False
    return True


def _write_and_rename(path: Path, data: bytes, mode: int) -> None:
    temporary = f"{path}.{os.urandom(16).hex()}.tmp"
    try:
        with open(temporary, "xb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
        os.replace(temporary, path)
    except FileNotFoundError:
        pass  # the cache was cleared meanwhile
    finally:
        _remove(temporary)


def _remove(path: str | Path) -> bool:
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


_caches: dict[str, Cache] = {}


def open_cache() -> Cache:
    """The cache that the environment names."""
    folder = config.CACHE_DIR.get() or os.path.join(config.XDG_CACHE_HOME.get(), "hlocc")
    folder = os.path.abspath(os.path.expanduser(folder))
    cache = _caches.get(folder) or _caches.setdefault(folder, Cache(Path(folder)))
    cache.disk_limit, cache.is_shared = config.CACHE_SIZE.get(), config.CACHE_SHARED.get()
    return cache


def _reset_after_fork() -> None:
    for cache in _caches.values():
        cache._reset_after_fork()


os.register_at_fork(after_in_child=_reset_after_fork)
