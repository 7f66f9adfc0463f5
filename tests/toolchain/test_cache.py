import contextlib
import os

import pytest

import hlocc
from hlocc.toolchain import Cache, cache_key, open_cache

KEYS = [cache_key(str(n)) for n in range(20)]


def path_of(folder, key):
    (path,) = folder.glob(f"*/{key}")
    return path


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: b + b"x"]
)
def test_a_damaged_entry_is_dropped(tmp_path, damage):
    Cache(tmp_path).put(KEYS[0], b"value")
    assert Cache(tmp_path).get(KEYS[0]) == b"value"
    path = path_of(tmp_path, KEYS[0])
    path.write_bytes(damage(path.read_bytes()))
    assert Cache(tmp_path).get(KEYS[0]) is None
    assert not path.exists()


def test_an_entry_under_another_key_is_dropped(tmp_path):
    for key in KEYS[:2]:
        Cache(tmp_path).put(key, key.encode())
    path_of(tmp_path, KEYS[0]).replace(path_of(tmp_path, KEYS[1]))
    assert Cache(tmp_path).get(KEYS[1]) is None


def test_the_disk_drops_the_least_recently_used(tmp_path):
    cache = Cache(tmp_path, disk_limit=10_000, memory_limit=0)
    for age, key in enumerate(KEYS[:9]):
        cache.put(key, bytes(1000))
        os.utime(path_of(tmp_path, key), (age, age))
    cache.get(KEYS[0])
    cache.put(KEYS[9], bytes(1000))
    assert [n for n in range(10) if not cache.get(KEYS[n])] == [1, 2, 3]
    assert cache.stats().size <= 10_000


def test_memory_drops_the_least_recently_used(tmp_path):
    cache = Cache(tmp_path / "unused", disk_limit=0, memory_limit=25)
    for key in (KEYS[0], KEYS[1], KEYS[0], KEYS[2]):
        cache.put(key, bytes(10))
    assert [bool(cache.get(key)) for key in KEYS[:3]] == [True, False, True]
    assert not cache.folder.exists()


def test_clearing_spares_files_of_others(tmp_path):
    cache = Cache(tmp_path)
    cache.put(KEYS[0], b"value")
    others = [tmp_path / "lock", *map(path_of(tmp_path, KEYS[0]).with_name, ("notes.txt", KEYS[1]))]
    for other in others:
        other.write_text("mine")
    cache.put(KEYS[2], b"value")
    assert cache.clear() == 2
    assert [other.read_text() for other in others] == ["mine"] * 3
    assert cache.get(KEYS[0]) is None and cache.stats().entries == 0


def test_an_unusable_folder_costs_one_warning(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file" / "cache")
    with pytest.warns(UserWarning, match="HLOCC_CACHE_DIR") as caught:
        for key in KEYS:
            assert cache.claim(key)
            cache.put(key, b"value")
    assert len(caught) == 1 and cache.get(KEYS[0]) == b"value"


def test_a_bad_size_is_an_error(cache_folder, monkeypatch):
    monkeypatch.setenv("HLOCC_CACHE_SIZE", "1.5G")
    assert open_cache().disk_limit == 3 << 29
    monkeypatch.setenv("HLOCC_CACHE_SIZE", "lots")
    with pytest.raises(hlocc.Error, match="lots"):
        open_cache()


@pytest.mark.parametrize("part", ["folder", "subfolder", "entry"])
@pytest.mark.parametrize(("mode", "cause"), [(0o707, "anyone can write"), (0o770, "a group can write")])
def test_what_others_can_write_is_not_read(tmp_path, part, mode, cause):
    Cache(tmp_path).put(KEYS[0], b"value")
    entry = path_of(tmp_path, KEYS[0])
    {"folder": tmp_path, "subfolder": entry.parent, "entry": entry}[part].chmod(mode)
    with pytest.warns(UserWarning, match=cause):
        assert Cache(tmp_path).get(KEYS[0]) is None
    with pytest.warns(UserWarning, match=cause) if part != "entry" else contextlib.nullcontext():
        assert Cache(tmp_path).clear() == 0


def test_another_users_cache_is_read_only_if_it_is_declared_shared(cache_folder, monkeypatch):
    Cache(cache_folder).put(KEYS[0], b"value")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(UserWarning, match="another user owns"):
        assert open_cache().get(KEYS[0]) is None
    monkeypatch.setenv("HLOCC_CACHE_SHARED", "1")
    assert open_cache().get(KEYS[0]) == b"value"


@pytest.mark.parametrize("umask", [0, 0o077])
@pytest.mark.parametrize(("shared", "modes"), [("0", {0o700, 0o600}), ("1", {0o770, 0o660})])
def test_permissions_do_not_follow_the_umask(cache_folder, monkeypatch, umask, shared, modes):
    monkeypatch.setenv("HLOCC_CACHE_SHARED", shared)
    usual = os.umask(umask)
    try:
        open_cache().put(KEYS[0], b"value")
    finally:
        os.umask(usual)
    assert {path.stat().st_mode & 0o777 for path in (cache_folder, *cache_folder.rglob("*"))} == modes


@pytest.mark.parametrize("name", ["hlocc-cache.lock", f"hlocc-{KEYS[0][0]}"])
def test_a_link_in_the_folder_is_not_followed(tmp_path, name):
    folder, elsewhere = tmp_path / "cache", tmp_path / "elsewhere"
    folder.mkdir(0o700)
    (folder / name).symlink_to(elsewhere)
    with pytest.warns(UserWarning, match="symbolic link"):
        Cache(folder).put(KEYS[0], b"value")
    assert not elsewhere.exists()


def test_the_folder_itself_may_be_a_link(tmp_path):
    (tmp_path / "real").mkdir(0o700)
    (tmp_path / "link").symlink_to(tmp_path / "real")
    Cache(tmp_path / "link").put(KEYS[0], b"value")
    assert Cache(tmp_path / "link").get(KEYS[0]) == b"value"
