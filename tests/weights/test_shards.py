import pytest

from forge_rl.errors import RunError
from forge_rl.weights import shards


def test_weights_are_not_joined_while_another_nodes_shard_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "LISTING_SECONDS", 0)
    (tmp_path / shards.WEIGHT_SHARDS).mkdir()
    with pytest.raises(RunError, match=r"does not see .*theirs.*all nodes share"):
        shards.Shards(None, 0, 2, ()).join_weights(tmp_path, ["theirs"])
