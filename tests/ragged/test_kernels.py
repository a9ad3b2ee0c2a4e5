"""Compiled loops, whatever has happened to Numba's cache."""

import numba

from graphrl.ragged.kernels import compiled


def successor(number):
    return number + 1


def test_a_damaged_cache_is_replaced_and_one_that_cannot_be_written_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compiled(successor)(1)
    (index,) = tmp_path.rglob("*.nbi")
    index.write_bytes(index.read_bytes()[:30])
    assert compiled(successor)(2) == 3
    loaded = compiled(successor)
    assert (loaded(3), loaded.stats.cache_hits.total()) == (4, 1)
    index.unlink()
    index.mkdir()
    assert compiled(successor)(4) == 5
