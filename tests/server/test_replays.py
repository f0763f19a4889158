"""Replays and evaluations over HTTP."""


async def test_replay_and_evaluation_run_no_refund(site):
    blocked = await site.send("refund A-7")
    path = f"/v1/tasks/{blocked.task_id}"
    assert (await site.admin.post(f"{path}/replay")).status_code == 409
    await site.delta.approve(blocked.pending_approvals[0].id)
    await site.delta.wait(blocked)
    replayed = (await site.admin.post(f"{path}/replay", json={"results": {"refund": "No."}})).json()
    assert (replayed["output"], replayed["calls"][0]["change"]) == ("No.", "same")
    assert "assert_replay_matches" in (await site.admin.get(f"{path}/pytest")).json()["source"]
    body = {"task_ids": [blocked.task_id, "task_pruned"], "compare": True}
    evaluation = (await site.admin.post("/v1/evaluations", json=body)).json()
    assert (evaluation["exit_code"], list(evaluation["baseline"])) == (0, [blocked.task_id])
    assert list(evaluation["skipped"]) == ["task_pruned"]
    assert len(site.world.refunds) == 1
