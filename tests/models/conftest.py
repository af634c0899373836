import os
from collections import defaultdict


def pytest_terminal_summary(terminalreporter):
    """After `make families`, count the families by how they ran, and name those in the smaller groups."""
    if not os.environ.get("ALL_FAMILIES"):
        return
    families = defaultdict(list)
    for report in terminalreporter.stats.get("passed", ()):
        if outcome := dict(report.user_properties).get("outcome"):
            families[outcome].append(report.nodeid.partition("[")[2].removesuffix("]"))
    for outcome, names in sorted(families.items()):
        listed = f": {', '.join(sorted(names))}" if len(names) < 100 else ""
        terminalreporter.write_line(f"{len(names):4} {outcome}{listed}")
