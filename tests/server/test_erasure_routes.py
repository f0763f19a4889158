"""Erasure and export over HTTP and in the console."""

from server.shop import KEY, PRIVATE, stock


async def test_erasing_a_key_removes_its_data_and_its_bound_tokens(site):
    await stock(site)
    bound = await site.as_role("sender", key=KEY)
    assert PRIVATE in (await site.admin.post("/v1/export", json={"key": KEY})).text
    assert (await bound.post("/v1/erase", json={"key": KEY})).status_code == 403
    assert (await site.admin.post("/v1/erase", json={})).status_code == 422
    assert (await site.admin.post("/v1/erase", json={"key": KEY})).json()["tasks"] > 0
    assert (await site.admin.post("/v1/export", json={"key": KEY})).json()["tables"] == {}
    assert (await bound.get("/v1/tasks")).status_code == 401


async def test_the_console_erases_only_if_the_name_is_typed_twice(site):
    await stock(site)
    form = {"kind": "key", "name": KEY}
    assert (await site.admin.post("/erasure", data=form | {"confirmation": "x"})).status_code == 422
    assert PRIVATE in (await site.admin.get("/export.json", params={"key": KEY})).text
    erased = await site.admin.post("/erasure", data=form | {"confirmation": KEY})
    assert "Erased tasks" in erased.text
    assert await site.delta.tasks(key=KEY) == []
