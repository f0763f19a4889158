"""Splitting a docstring into the description of a function and those of its parameters."""

import re
from collections.abc import Collection

lazy import docstring_parser

_TITLES = "Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments|Other Parameters"
_INDENTED_LINES = r"(?:\n+[ \t]+.*)"
# Only these sections are parsed, because the parser drops any text that it does not recognize.
_PARAMETER_SECTION = re.compile(
    rf"^(?:{_TITLES}):[ \t]*(?P<GOOGLE>{_INDENTED_LINES}+)"
    rf"|^(?:{_TITLES})[ \t]*\n-{{3,}}[ \t]*(?P<NUMPYDOC>(?:\n(?!.*\n-{{3,}}).*)+)"
    rf"|^(?P<REST>:(?:param|parameter|arg|argument|key|keyword) .*{_INDENTED_LINES}*)"
    rf"|^(?P<EPYDOC>@(?:param|keyword) .*{_INDENTED_LINES}*)"
    r"|^[:@]type \w+:.*",
    re.MULTILINE | re.IGNORECASE,
)
_HEADERS = {"GOOGLE": "Args:", "NUMPYDOC": "Parameters\n----------", "REST": "\n", "EPYDOC": "\n"}


def split_docstring(docstring: str, parameter_names: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return the text outside the parameter sections, and each parameter's description.

    A section that is malformed, or names something not in `parameter_names`, stays in the text.
    """
    descriptions: dict[str, str] = {}

    def extract_section(section: re.Match[str]) -> str:
        if (style := section.lastgroup) is None:
            return ""
        try:
            parsed = docstring_parser.parse(
                f"Summary.\n\n{_HEADERS[style]}{section[style]}",
                docstring_parser.DocstringStyle[style],
            )
        except docstring_parser.ParseError:
            return section[0]
        entries = {
            name.strip("-*`\\ "): parameter.description or ""
            for parameter in parsed.params
            for name in parameter.arg_name.split(",")
        }
        descriptions.update(entries)
        return "" if entries and all(name in parameter_names for name in entries) else section[0]

    remainder = _PARAMETER_SECTION.sub(extract_section, docstring)
    return re.sub(r"\n{3,}", "\n\n", remainder).strip(), descriptions
