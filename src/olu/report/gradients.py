"""`olu.analyze`: a comparison of learners on a user's gradients, in words, tables and plots."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from olu.analysis.comparison import BETAS, Comparison, Score, compare
from olu.analysis.reading import read_gradients
from olu.analysis.training.log import Log, is_log, read_log
from olu.learners import Learner
from olu.report.page import Formula, Page, Plot, Section, Table, show
from olu.report.training import TrainingReport


def analyze(
    gradients: Any,
    learners: Mapping[str, Learner] | Sequence[Learner] = (),
    *,
    betas: Sequence[float] = BETAS,
    path: float | None = None,
) -> "Analysis | TrainingReport":
    """Which learner, and which beta, would have done best on these gradients.

    `gradients` is array-like of shape (T, ...), a file's path, or a data frame, whose columns are
    judged as a file's are. Your own `learners` join the built-in ones at `lr=1`. All updates are
    clipped to [-1, 1]. Regret is against the best comparator in that box whose path is at most
    `path` in each coordinate, by default sqrt(T).
    A monitor, its log or that log's path gives a report on that training run instead.

    >>> import olu
    >>> result = olu.analyze(olu.streams.switching(2000, 8, period=200), betas=[0.5, 0.9, 0.999])
    >>> result.best_beta
    0.9
    """
    if isinstance(gradients, str | os.PathLike):
        gradients = read_log(gradients) if is_log(gradients) else read_gradients(gradients).values
    elif hasattr(gradients, "columns") or hasattr(gradients, "iloc"):
        from olu.analysis.reading.tables import from_frame  # pandas is slow to load.

        gradients = from_frame(gradients)
    elif hasattr(gradients, "probe"):  # a monitor
        gradients = gradients.log()
    if isinstance(gradients, Log):
        if learners or path is not None:
            raise ValueError("a log takes no learners or path: analyze log.gradients(name) instead")
        if betas is not BETAS:
            raise ValueError("a log cannot tell which beta trains best: race them with olu.compare")
        return TrainingReport(gradients)
    return Analysis(**vars(compare(gradients, learners, betas, path)))


class Analysis(Comparison):
    """A comparison that prints as a table, displays in a notebook and saves as a page."""

    def lead(self) -> str:
        return (
            f"{self.rounds:,} rounds of {self.coordinates:,} coordinate"
            f"{'s' * (self.coordinates != 1)}. Updates are clipped to [-1, 1]. Regret is against "
            f"the best comparator in that box with a path of at most {show(self.path)} in each "
            "coordinate."
        )

    def answers(self) -> Table:
        """The findings, a sentence each."""
        ftrl, (theorem, bound) = self.best_ftrl, next(iter(self.bounds.items()))
        memory = 1 - (ftrl.beta or 0)
        rows = [
            ["Best learner", f"{self.best.name}, with regret {show(self.best.regret)}."],
            [
                "Best beta",
                f"{ftrl.beta:.5g}, a memory of about {1 / memory:,.0f} rounds."
                if memory
                else "1: forgetting nothing did best.",
            ],
            *([name.capitalize(), _effect(*pair)] for name, pair in self.effects.items()),
            [
                "Bound",
                f"{ftrl.name} has {ftrl.regret / bound.total:.1%} of the regret that {theorem} "
                f"allows: {show(ftrl.regret)} of {show(bound.total)}.",
            ],
        ]
        return Table(["Question", "Answer"], rows)

    def ranking(self) -> Table:
        return Table(
            ["Learner", "Regret", "Total loss", "Mean |update|", "lr"],
            [[s.name, s.regret, s.loss, s.mean_update, s.lr] for s in self.scores],
            "The total loss is what the updates would have changed the objective by, to first "
            "order. A learner with small updates gains little and risks little.",
            marked=[0],
        )

    def page(self) -> Page:
        regret = self.best_ftrl.regret
        bounds = Table(
            ["Bound", "Value", "Regret / bound", "Terms"],
            [
                [name, bound.total, regret / bound.total, _terms(bound.terms)]
                for name, bound in self.bounds.items()
            ],
            f"Bounds on the regret of {self.best_ftrl.name}, which is {show(regret)}. Its largest "
            f"update before clipping, M, is {show(self.m_beta)}.",
        )
        learners_plot, path_plot = self._plots()
        caveat = (
            "The gradients are replayed as they were recorded. Another optimizer would have met "
            "other gradients, so this ranks learners as predictors of your gradients, and is no "
            "forecast of a training run."
        )
        definition = Formula(
            r"R_T=\sum_{t=1}^{T}\langle g_t,\Delta_{t-1}\rangle"
            r"\;-\;\min_{u}\,\sum_{t=1}^{T}\langle g_t,u_{t-1}\rangle"
        )
        return Page(
            "Learners on your gradients",
            self.lead(),
            [
                self.answers(),
                caveat,
                Section("Learners", [learners_plot, self.ranking()], "learners"),
                Section("Regret and its bounds", [definition, bounds, path_plot], "bounds"),
            ],
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write one self-contained HTML page."""
        self.page().save(path)

    def _repr_html_(self) -> str:
        return self.page()._repr_html_()

    def __repr__(self) -> str:
        return "\n".join(f"{question:<13} {answer}" for question, answer in self.answers().rows)

    def __str__(self) -> str:
        ranking = self.ranking()
        cells = [ranking.header, *([show(cell) for cell in row] for row in ranking.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])])
            for name, *numbers in cells
        ]
        return "\n".join([self.lead(), "", *lines, "", repr(self)])

    def _plots(self) -> tuple[Plot, Plot]:
        from olu.report import plots  # Matplotlib is slow to load, and a table needs none of it.

        (plain, ftrl), (undiscounted, _) = self.effects.values()
        shown = list(dict.fromkeys([ftrl, plain, undiscounted, self.best]))
        swept = sorted((s.beta, s.regret) for s in self.scores if s.beta and s.beta < 1)
        with plots.panels(2, height=3.4) as (by_beta, by_round):
            by_beta.plot(
                [1 / (1 - b) for b, _ in swept], [r for _, r in swept], "o-", label="β-FTRL"
            )
            by_beta.axhline(plain.regret, ls="--", color="C1", label="best without momentum")
            by_beta.axhline(undiscounted.regret, ls="--", color="C2", label="β = 1")
            by_beta.set(xscale="log", xlabel="memory in rounds, 1 / (1 − β)", ylabel="regret")
            for score in shown:
                color = f"C{[ftrl, plain, undiscounted, self.best].index(score)}"
                label = plots.plain(score.name[:40])
                by_round.plot(self.marks, self.history[score.name], color=color, label=label)
            by_round.set(xlabel="round", ylabel="total loss")
            for axes in (by_beta, by_round):
                axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, fontsize="small")
            learners = plots.embed(
                by_beta, "Left: regret at each beta. Right: the loss so far. Lower is better."
            )
        with plots.panels(1, height=2.7) as (axes,):
            axes.plot(*self.curve)
            axes.plot(self.path, ftrl.regret, "o", color="C1", ms=7, label="the path used above")
            axes.set_xscale("symlog", linthresh=1, linscale=0.4)
            axes.set(xlabel="path length in each coordinate", ylabel="worst-case regret")
            axes.legend()
            caption = (
                f"{ftrl.name} against comparators of every path length. The length shifts all "
                "learners' regret alike, so it does not change their order."
            )
            return learners, plots.embed(axes, caption)


def _effect(without: Score, within: Score) -> str:
    saved = without.loss - within.loss
    verdict = f"{'Saved' if saved > 0 else 'Cost'} {show(abs(saved))}" if saved else "Saved nothing"
    return (
        f"{verdict}: regret {show(within.regret)} for {within.name}, against "
        f"{show(without.regret)} for {without.name}."
    )


def _terms(terms: dict[str, float]) -> str:
    return "; ".join(f"{name} {show(value)}" for name, value in terms.items())
