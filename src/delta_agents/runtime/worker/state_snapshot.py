"""Journals the conversation state that a task starts from, which a replay needs."""

from delta_agents.runtime.journal import entries
from delta_agents.runtime.transaction.step import StepContext, StepGate
from delta_agents.store.history import state_rows


class StateSnapshotGate(StepGate):
    def defer_planning(self, step: StepContext) -> bool:
        if not step.projection.has_state_snapshot:
            fields = state_rows.read_fields(step.unit_of_work.tx, step.task.key)
            step.append_entry(entries.StateLoaded(fields=fields))
        return False
