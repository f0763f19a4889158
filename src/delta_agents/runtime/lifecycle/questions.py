"""Questions that a model asks the user. An open question is its task's wait."""

from delta_agents.errors import ConflictError
from delta_agents.governance.waits import Wait, WaitReason
from delta_agents.records import Question
from delta_agents.runtime.journal import entries
from delta_agents.runtime.transaction.unit_of_work import UnitOfWork
from delta_agents.store.session import TaskSession
from delta_agents.store.tasks.task import Task

TOOL_NAME = "ask_user"


def ask_question(unit_of_work: UnitOfWork, task: Task, call_index: int, text: str) -> None:
    unit_of_work.start_wait(task, Wait(WaitReason.USER_INPUT, text, subject=str(call_index)))


def list_questions(session: TaskSession, ancestor: Task) -> tuple[Question, ...]:
    """The open questions of `ancestor` and its descendants, ordered by agent."""
    if ancestor.status.ended:
        return ()
    return tuple(
        Question(f"{task.id}_{task.wait.subject}", task.id, agent, task.wait.message)
        for agent, task in sorted(session.get_active_tasks(ancestor.key).items())
        if task.wait
        and task.wait.reason is WaitReason.USER_INPUT
        and any(member is ancestor for member in session.get_lineage(task))
    )


def find_question(session: TaskSession, ancestor: Task, question_id: str | None) -> Question:
    """With no `question_id`, the subtree of `ancestor` must have exactly one open question."""
    matches = [
        question
        for question in list_questions(session, ancestor)
        if question_id in (None, question.id)
    ]
    if not matches:
        which = "no open question" + (" with that id" if question_id else "")
        raise ConflictError(
            f"task {ancestor.id} is {ancestor.status} and has {which}; inspect() lists them"
        )
    if len(matches) > 1:
        asking_tasks = ", ".join(question.task_id for question in matches)
        raise ConflictError(
            f"task {ancestor.id} has {len(matches)} open questions; answer each by its "
            f"question_id, or by the id of the task that asked: {asking_tasks}"
        )
    return matches[0]


def answer_question(unit_of_work: UnitOfWork, question: Question, text: str) -> None:
    task, call_index = unit_of_work.get_task(question.task_id), question.id.rpartition("_")[2]
    result = entries.CallResult(text=text)
    unit_of_work.append_entry(
        task,
        entries.CallFinished(
            call_index=int(call_index), action=TOOL_NAME, result=result, trust=entries.FROM_CALLER
        ),
    )
    unit_of_work.end_wait(task, WaitReason.USER_INPUT)
