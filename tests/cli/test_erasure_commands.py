"""`delta-agents erase` and `export`."""

from support.workers import encode_plan


def test_erase_needs_confirmation_and_removes_what_export_prints(cli):
    cli("run", "crew", encode_plan(), "--agent=clerk", "--key=ann")
    refused = cli("erase", "--key=ann", code=2)
    assert "--yes" in refused.err
    assert len(cli("export", "--key=ann").json["tables"]["tasks"]) == 1
    assert cli("erase", "--key=ann", "--yes", "--json").json["tasks"] == 1
    assert cli("export", "--key=ann").json["tables"] == {}
    assert "--key, --account or both" in cli("erase", "--yes", code=2).err
