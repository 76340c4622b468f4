"""A pytest plugin that fails a test which skips for want of something that CI installs."""

import pytest

# What no installation can supply.
EXCUSES = ("needs the corpus", "needs a network namespace")


def _refuse_skip(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(excuse in reason for excuse in EXCUSES):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nCI must run this test. Install what it needs in .ci/run."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))
