import shutil
import subprocess

import pytest
import yaml

from support import ROOT

RULES_PATH, CASES_PATH = ROOT / "deploy/chart/alerts.yaml", ROOT / "tests/deploy/alert_cases.yaml"


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
def test_alerts_fire_on_faults_and_not_below_their_thresholds():
    result = subprocess.run(
        ["promtool", "test", "rules", CASES_PATH], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_has_a_case_that_fires():
    [group] = yaml.safe_load(RULES_PATH.read_text())["groups"]
    tests = yaml.safe_load(CASES_PATH.read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"] if "exp_alerts" in case]
    assert {case["alertname"] for case in cases} == {rule["alert"] for rule in group["rules"]}
