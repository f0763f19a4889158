"""Every built-in tool, in the order in which models see them."""

from delta_agents.runtime.builtins.ask_user import ASK_USER
from delta_agents.runtime.builtins.delegate import DELEGATE
from delta_agents.runtime.builtins.final_answer import FINAL_ANSWER
from delta_agents.runtime.builtins.hand_off import HAND_OFF
from delta_agents.runtime.builtins.mail import SEND_MESSAGE, UNSEND_MESSAGE
from delta_agents.runtime.builtins.memories import RECALL, REMEMBER
from delta_agents.runtime.builtins.read_result import READ_RESULT
from delta_agents.runtime.builtins.tool_search import CALL_TOOL, SEARCH_TOOLS

BUILTIN_TOOLS = (
    SEARCH_TOOLS,
    CALL_TOOL,
    HAND_OFF,
    DELEGATE,
    SEND_MESSAGE,
    UNSEND_MESSAGE,
    REMEMBER,
    RECALL,
    READ_RESULT,
    ASK_USER,
    FINAL_ANSWER,
)
