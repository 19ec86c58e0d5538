from collections import Counter


def pytest_terminal_summary(terminalreporter):
    verdicts = Counter(
        verdict
        for report in terminalreporter.stats.get("passed", [])
        for name, verdict in report.user_properties
        if name == "random net"
    )
    for verdict, count in verdicts.most_common():
        terminalreporter.line(f"{count} random nets {verdict}")
