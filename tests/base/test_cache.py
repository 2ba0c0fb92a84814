"""The cache on disk."""

import os

import pytest

from vkrun.base import cache


def test_the_disk_cache_survives_damage_and_an_unwritable_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VKRUN_CACHE_DIR", str(tmp_path))
    cache.store("things", b"key", b"value")
    assert cache.fetch("things", b"key") == b"value"
    (entry,) = (tmp_path / "things").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.fetch("things", b"key") is None
    monkeypatch.setenv("VKRUN_CACHE_DIR", str(entry))
    cache.store("things", b"key", b"value")
    assert cache.fetch("things", b"key") is None


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 3500), ("MAX_ENTRIES", 3)])
def test_what_was_used_least_recently_is_dropped(tmp_path, monkeypatch, limit, value):
    monkeypatch.setenv("VKRUN_CACHE_DIR", str(tmp_path / "a [folder]"))
    monkeypatch.setattr(cache, limit, value)
    entries = [("things-old", b"a"), ("things-old", b"b"), ("things-new", b"c"), ("other", b"d")]
    for section, key in entries:
        cache.store(section, key, bytes(1000))
        for path in tmp_path.glob("*/*/*"):  # A clock may be too coarse to tell the stores apart.
            os.utime(path, (0, path.stat().st_mtime - 10))
    foreign = tmp_path / "a [folder]/things-old/notes.txt"
    foreign.write_bytes(bytes(5000))
    os.utime(foreign, (0, 0))
    assert cache.fetch("things-old", b"a")
    cache.store("things-new", b"e", bytes(1000))
    kept = [key for section, key in [*entries, ("things-new", b"e")] if cache.fetch(section, key)]
    assert kept == [b"a", b"c", b"d", b"e"]
    assert foreign.exists()


def test_an_entry_past_the_limit_pushes_nothing_out(tmp_path, monkeypatch):
    monkeypatch.setenv("VKRUN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 1000)
    cache.store("things", b"small", b"value")
    cache.store("things", b"large", bytes(1000))
    assert [cache.fetch("things", key) for key in (b"small", b"large")] == [b"value", None]
