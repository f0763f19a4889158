from proving.batch_kill import run_with_kills


def test_a_batch_runs_each_effect_once_within_its_ceiling_through_kills(store, tmp_path):
    report = run_with_kills(store, tmp_path, 80)
    assert (report["problems"], report["completed"], report["effects"]) == ([], 80, 80)
