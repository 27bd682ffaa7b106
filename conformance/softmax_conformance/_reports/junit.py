"""The report for CI servers: one test case for each check."""

from xml.etree import ElementTree

from .._describe import printable
from .._run.results import Report, Status

SKIPPED = (Status.KNOWN, Status.REPORTED, Status.NOT_RUN)


def render(reports: list[Report]) -> str:
    root = ElementTree.Element("testsuites")
    for report in reports:
        target = printable(report.target)
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name=target,
            tests=str(len(report.results)),
            failures=str(len(report.failures)),
            errors="0",
            skipped=str(sum(result.status in SKIPPED for result in report.results)),
        )
        for result in report.results:
            case = ElementTree.SubElement(suite, "testcase", classname=target, name=result.id)
            text = "\n".join(map(printable, str(result).split("\n")))
            if result.status == Status.FAILED and result.failure:
                ElementTree.SubElement(case, "failure", message=printable(result.failure.cause)).text = text
            elif result.status in SKIPPED:
                ElementTree.SubElement(case, "skipped", message=printable(f"{result.status}: {result.note}"))
            elif result.status == Status.FIXED:
                ElementTree.SubElement(case, "system-out").text = text
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True) + "\n"
