import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import olu
from olu.cli import app
from olu.experiments.paper import document
from olu.experiments.paper.claims import Check, Claim, Correction
from olu.experiments.paper.sections import conversion, disguise, theorems, tightness
from olu.report.page import Section


def run(folder):
    result = CliRunner().invoke(app, ["paper", "--out", str(folder)], catch_exceptions=False)
    return result, {c["id"]: c for c in json.loads((folder / "claims.json").read_text())}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    return folder, *run(folder)


def test_every_claim_holds(report):
    folder, result, claims = report
    assert result.exit_code == 0
    assert sorted(path.name for path in folder.iterdir()) == ["claims.json", "index.html"]
    assert len(claims) == 30
    assert all(claim["holds"] and claim["figures"] for claim in claims.values())
    wrong = {name for name, claim in claims.items() if not claim["as_printed"]}
    assert wrong >= {"theorem-3.3", "theorem-4.1", "corollary-3.4", "corollary-3.5", "clipped-step"}
    assert all(claims[name]["correction"]["counterexample"] for name in wrong)


def test_misprints_are_told_from_changes_of_substance(report):
    _, result, claims = report
    kinds = {name: c["correction"]["kind"] for name, c in claims.items() if c["correction"]}
    assert kinds["theorem-4.1"] == kinds["lemma-b.5"] == "misprint"  # each a misplaced index
    assert kinds["corollary-3.4"] == kinds["corollary-3.5"] == "substance"  # missing assumptions
    misprints = list(kinds.values()).count("misprint")
    counts = (
        f"{len(claims) - len(kinds)} hold as printed, {misprints} once a misprint is mended, and "
        f"{len(kinds) - misprints} after a change of substance"
    )
    root = Path(__file__).parents[2]
    docs = [(root / name).read_text(encoding="utf-8") for name in ("README.md", "docs/paper.md")]
    for text in (result.stdout, *docs):
        assert counts in " ".join(text.split())


def test_the_page_opens_on_the_idea(report, open_page):
    page = open_page(report[0] / "index.html")
    headings = page.locator("h2").all_inner_texts()
    assert headings[:4] == ["The game", "Why Adam is FTRL", "Notation", "The claims, checked"]
    assert "ICML 2024, arXiv 2402.01567" in page.locator(".note").first.inner_text()
    assert page.locator("#game .formula").bounding_box()["y"] < 800
    caption = page.locator("#idea figcaption").inner_text()
    adam, *others = map(int, re.search(r"regret (\d+).*\((\d+)\).*\((\d+)\)", caption).groups())
    assert 0 < 2 * adam < min(others)
    misprint, substance = (
        page.locator(f'[id="{name}"] h3 .badge').evaluate(
            "badge => [badge.innerText, getComputedStyle(badge).backgroundColor]"
        )
        for name in ("lemma-b.5", "corollary-3.5")
    )
    assert (misprint[0], substance[0]) == ("misprint", "change of substance")
    assert misprint[1] != substance[1]


def test_figure_2_states_its_reading_and_the_crossing(report):
    method = report[2]["figure-2"]["method"]
    assert "α = 0.000709" in method
    crossing = re.search(r"SGD is ahead from round ([\d,]+)", method)[1]
    # SGD lowers F by 0.75^2 lr / d a round, so it reaches Adam's 0.288 near round 12,700.
    assert int(crossing.replace(",", "")) == pytest.approx(12_700, rel=0.05)


def test_the_chapter_on_matrices_shows_what_it_says(report, open_page):
    chapter = open_page(report[0] / "index.html").locator("#matrices")
    _, *rows = chapter.locator("table").last.locator("tr").all_inner_texts()
    names, *columns = zip(*map(str.split, rows), strict=True)
    axes, turned, _, box, ball = (dict(zip(names, map(int, c), strict=True)) for c in columns)
    assert all(turned[name] < 0.9 * axes[name] for name in ("Signum", "Adam"))
    for name in ("Muon", "OneSidedFTRL", "MatrixFTRL"):
        assert axes[name] == turned[name] > turned["Adam"]
    assert (max(box, key=box.get), max(ball, key=ball.get)) == ("Signum", "Muon")
    note = chapter.locator(".note").inner_text()
    paid, bound = map(float, re.search(r"is ([\d.]+), and the bound is ([\d.]+)\.", note).groups())
    assert 0 < paid < bound


def test_the_page_loads_offline(report, open_page):
    page = open_page(report[0] / "index.html")
    assert page.locator("section section:has(.formula)").count() == len(report[2])
    assert page.locator("img").count() == 11
    assert page.locator(".bad").count() == 0


def test_a_broken_identity_fails_the_command(tmp_path, monkeypatch):
    real = olu.bounds.interval_regret

    def off(*arguments):
        return dataclasses.replace(bound := real(*arguments), total=bound.total + 1e-6)

    monkeypatch.setattr(olu.bounds, "interval_regret", off)
    monkeypatch.setattr(document, "SECTIONS", [conversion])
    for chapter in ("paper.matrices", "findings.chapter"):  # they have no verdict, and are slow
        monkeypatch.setattr(f"olu.experiments.{chapter}.chapter", lambda *_: Section("", []))
    result, claims = run(tmp_path)
    assert result.exit_code == 1
    assert [name for name, claim in claims.items() if not claim["holds"]] == ["lemma-b.5"]
    assert "fails" in (tmp_path / "index.html").read_text()


def test_a_learner_with_the_wrong_beta_fails_proposition_2_3(monkeypatch):
    monkeypatch.setattr(disguise, "BetaFTRL", lambda b1, b2: olu.BetaFTRL(b1, b2**2))
    assert not next(disguise.claims()).holds


def test_a_bound_cut_by_a_fifth_fails_its_claim(monkeypatch):
    real = olu.bounds.discounted_regret

    def cut(*arguments, **options):
        return dataclasses.replace(bound := real(*arguments, **options), total=0.8 * bound.total)

    monkeypatch.setattr(olu.bounds, "discounted_regret", cut)
    monkeypatch.setattr(theorems, "_THEOREMS", theorems._THEOREMS[:3])
    monkeypatch.setattr(tightness, "TARGETS", dict(list(tightness.TARGETS.items())[:3]))
    assert [claim.holds for claim in theorems.claims()] == [True, False, False, False]


def test_nan_or_a_counterexample_that_refutes_nothing_fails():
    claim = Claim("a", "A", "B", [], "", [Check("x", np.nan)])
    assert json.loads(json.dumps(claim.to_dict(), allow_nan=False))["holds"] is False
    fix = Correction("misprint", "", "", [Check("y", 0.0, low=1.0)])
    assert not Claim("a", "A", "B", [], "", [Check("x", 0.0)], fix).holds


def test_a_bad_folder_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setattr(document, "check", None)
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot make the folder"):
        run(tmp_path / "file")
