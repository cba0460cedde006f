"""A verdict as Markdown for a job summary, and as JUnit XML."""

import re
from collections.abc import Iterable
from xml.etree import ElementTree

from edgeyard.benchmarks.gate import verdict_text
from edgeyard.benchmarks.gate.verdict import Verdict

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#$@!]|:(?=\S)|(?<=www)\.")


def markdown(verdict: Verdict) -> str:
    """The headline, tables and notes, with every name escaped."""
    parts = [f"### {_text(verdict_text.headline(verdict))}"]
    for table in verdict_text.tables(verdict):
        rule = "|---" * table.text_columns + "|--:" * (len(table.header) - table.text_columns) + "|"
        parts.append("\n".join([_row(table.header), rule, *map(_row, table.rows)]))
    return "\n\n".join([*parts, *map(_text, verdict_text.notes(verdict))]) + "\n"


def junit(verdict: Verdict) -> str:
    """A test case for latency and for each limit. Inconclusive is an error, and so no pass."""
    problem = {"regression": "failure", "inconclusive": "error"}.get(verdict.latency)
    cases = [("latency", problem, verdict_text.latency(verdict))]
    for limit in verdict.limits:
        name, allowed, found, _ = verdict_text.limit_row(limit)
        cases.append((name, None if limit.met else "failure", f"{allowed}; {found}"))
    problems = [problem for _, problem, _ in cases]
    counts = {f"{kind}s": str(problems.count(kind)) for kind in ("failure", "error")}
    root = ElementTree.Element("testsuites")
    about = counts | {"name": "edgeyard check", "tests": str(len(cases))}
    suite = ElementTree.SubElement(root, "testsuite", about)
    for name, problem, message in cases:
        names = {"classname": _printable(verdict.candidate.name), "name": _printable(name)}
        case = ElementTree.SubElement(suite, "testcase", names)
        if problem:
            ElementTree.SubElement(case, problem, message=_printable(message))
        ElementTree.SubElement(case, "system-out").text = _printable(message)
    ElementTree.SubElement(suite, "system-out").text = markdown(verdict)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _printable(text))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(map(_text, cells))} |"
