"""Follow the regularised leader, on discounted losses. Adam and its kin are this one rule."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from olu import ops
from olu.learners.base import Learner, require, require_betas
from olu.learners.kinds import Mean, MeanSquare, Ratio, Scale
from olu.ops import Value


class Weights(NamedTuple):
    """One round's settings of the rule `m <- beta1 m + new1 g`, `s <- hypot(beta2 s, new2 g)`."""

    beta1: Value
    beta2: Value
    new1: Value = 1.0
    new2: Value = 1.0
    eps: Value = 0.0
    alpha: Value = 1.0
    clip: Value = None
    amsgrad: bool = False


class Terms(NamedTuple):
    """What the rule's state stands for, in whichever form it is kept."""

    ratio: Value  # m / (s + eps)
    scale: Value  # s
    eps: Value
    m_beta: Value  # the size of the paper's ratio, whose sums give the newest loss the weight 1
    clipped: Value


class DiscountedFTRL(Learner):
    """Play `-clip(alpha * m / (s + eps))`. A subclass only says what the `weights` are.

    The state holds the ratio and not `m`. On zero losses `m` and `s` decay alike, so with eps = 0
    the ratio must hold still long after both have left the range of a float.
    """

    class State(NamedTuple):
        ratio: Ratio = 0.0  # m / (s + eps)
        scale: Scale = 0.0  # s
        peak: float = 0.0  # the largest s so far, which stands in for s in AMSGrad
        epsilon: float = 0.0  # the eps inside the ratio
        step: float = 0.0

    def weights(self, step: Value) -> Weights:
        """The settings for round `step`, counted from 1."""
        raise NotImplementedError

    def denominator(self, state: State) -> Value:
        """s + eps."""
        return (state.peak if self.weights(state.step).amsgrad else state.scale) + state.epsilon

    def observe(self, state: State, loss: Value) -> State:
        w = self.weights(state.step + 1)
        # s - (1 - beta2) s keeps the digits of a beta2 near 1 that float32 would round away.
        faded = ops.fma(w.beta2 - 1, state.scale, state.scale)
        scale = ops.flush(ops.hypot(faded, w.new2 * loss))
        new = self.State(0.0, scale, ops.maximum(state.peak, scale), w.eps, state.step + 1)

        inverse = ops.divide(1.0, self.denominator(new))
        carry = w.beta1 * self.denominator(state) * inverse
        if not w.amsgrad:
            coasting = (loss == 0) & (w.eps + state.epsilon == 0)
            carry = ops.where(coasting, ops.divide(w.beta1, w.beta2), carry)
        return new._replace(ratio=ops.fma(carry, state.ratio, w.new1 * loss * inverse))

    def ratio_and_scale(self, state: State) -> tuple[Value, Value]:
        return state.ratio, state.scale

    def play(self, state: State) -> Value:
        w = self.weights(state.step)
        update = -w.alpha * self.ratio_and_scale(state)[0]
        return update if w.clip is None else ops.clip(update, -w.clip, w.clip)

    def terms(self, state: State) -> Terms:
        """For the monitor, and for the closed form of a lazy row's missed steps."""
        w, (ratio, scale) = self.weights(state.step), self.ratio_and_scale(state)
        clipped = False if w.clip is None else ops.abs(self.play(state)) >= w.clip
        return Terms(ratio, scale, w.eps, ops.abs(ratio * ops.divide(w.new2, w.new1)), clipped)


class OnMoments(DiscountedFTRL):
    """The same rule on `m` and `v = s^2`: half the arithmetic, and half the range."""

    class State(NamedTuple):
        exp_avg: Mean = 0.0
        exp_avg_sq: MeanSquare = 0.0
        max_exp_avg_sq: float = 0.0
        step: float = 0.0

    def observe(self, state: Any, loss: Value) -> Any:
        w = self.weights(state.step + 1)
        m = ops.fma(w.beta1, state.exp_avg, w.new1 * loss)
        v = ops.fma(w.new2**2 * loss, loss, w.beta2**2 * state.exp_avg_sq)
        return self.State(m, v, ops.maximum(state.max_exp_avg_sq, v), state.step + 1)

    def ratio_and_scale(self, state: Any) -> tuple[Value, Value]:
        w = self.weights(state.step)
        scale = ops.sqrt(state.max_exp_avg_sq if w.amsgrad else state.exp_avg_sq)
        return ops.divide(state.exp_avg, scale + w.eps), scale


@dataclass(frozen=True)
class ScaleFreeFTRL(DiscountedFTRL):
    """Scale-free FTRL, (2.2): `Delta_t = -sum v_s / sqrt(sum v_s^2)`.

    >>> import olu
    >>> olu.play(olu.ScaleFreeFTRL(), [3.0, 4.0]).round(6).tolist()
    [0.0, -1.0, -1.4]
    """

    def weights(self, step: Value) -> Weights:
        return Weights(1.0, 1.0)


@dataclass(frozen=True)
class BetaFTRL(DiscountedFTRL):
    """Discounted FTRL, (2.4): `Delta_t = -sum b1^(t-s) v_s / (sqrt(sum (b2^(t-s) v_s)^2) + eps)`.

    `beta` is b1, and `beta2` is b2, by default the same. PyTorch's second beta is b2 squared.
    `clip` bounds the update, so the paper's radius D is `clip * lr`. With `eps=0` a coordinate
    whose losses have stopped keeps moving, as in the paper.

    >>> import olu
    >>> olu.play(olu.BetaFTRL(beta=0.75), [4.0, 4.0, 0.0]).round(6).tolist()
    [0.0, -1.0, -1.4, -1.4]
    """

    beta: float = 0.9
    beta2: float | None = None
    clip: float | None = None
    eps: float = 0.0

    def __post_init__(self) -> None:
        require("beta", self.beta, 0, 1, "[]")
        require("eps", self.eps, 0)
        if self.beta2 is not None:
            require("beta2", self.beta2, 0, 1, "[]")
        if self.clip is not None:
            require("clip", self.clip, 0, ends="(]")

    def weights(self, step: Value) -> Weights:
        beta2 = self.beta if self.beta2 is None else self.beta2
        return Weights(self.beta, beta2, eps=self.eps, clip=self.clip)


@dataclass(frozen=True)
class RatioAdam(DiscountedFTRL):
    """Adam's weights on the ratio and the scale, which hold at any size. See `Adam`."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    amsgrad: bool = False

    def __post_init__(self) -> None:
        require_betas(self.betas)
        require("eps", self.eps, 0)

    def weights(self, step: Value) -> Weights:
        b1, b2 = self.betas
        unbias = ops.sqrt(1 - b2**step)
        return Weights(
            beta1=b1,
            beta2=ops.sqrt(b2),
            new1=1 - b1,
            new2=ops.sqrt(1 - b2),
            eps=self.eps * unbias,
            alpha=ops.divide(unbias, 1 - b1**step),
            amsgrad=self.amsgrad,
        )


@dataclass(frozen=True)
class Adam(OnMoments, RatioAdam):
    """Adam as in PyTorch: `Delta_t = -m_t / (1 - b1^t) / (sqrt(v_t / (1 - b2^t)) + eps)`.

    `m` and `v` are the moving averages of the losses and of their squares. With `amsgrad`, the
    largest `v` so far stands in for `v_t`. It is discounted FTRL with the same `weights` and the
    same `play`. Only the state differs: it is PyTorch's `m` and `v = s^2`.

    >>> import olu
    >>> olu.play(olu.Adam(), [2.0, 2.0], lr=0.1).round(6).tolist()
    [0.0, -0.1, -0.1]
    """

    def to_ratio_form(self, state: OnMoments.State) -> DiscountedFTRL.State:
        """The same state, as `in_ratio_form(self)` keeps it."""
        scale, peak = ops.sqrt(state.exp_avg_sq), ops.sqrt(state.max_exp_avg_sq)
        ratio, eps = self.ratio_and_scale(state)[0], self.weights(state.step).eps
        return DiscountedFTRL.State(ratio, scale, peak, eps, state.step)

    def from_ratio_form(self, state: DiscountedFTRL.State) -> OnMoments.State:
        """The inverse of `to_ratio_form`."""
        m = state.ratio * self.denominator(state)
        return self.State(m, state.scale**2, state.peak**2, state.step)


def in_ratio_form(learner: Learner) -> Learner:
    """The same rule, but `Adam` with the state that stays exact at any scale of the losses."""
    if type(learner) is Adam:
        return RatioAdam(learner.betas, learner.eps, learner.amsgrad)
    return learner


@dataclass(frozen=True)
class AdaGrad(DiscountedFTRL):
    """AdaGrad, a learner without momentum (3.5): `Delta_t = -v_t / (sqrt(sum v_s^2) + eps)`.

    >>> import olu
    >>> olu.play(olu.AdaGrad(), [3.0, 4.0, 0.0]).round(6).tolist()
    [0.0, -1.0, -0.8, 0.0]
    """

    eps: float = 0.0

    def __post_init__(self) -> None:
        require("eps", self.eps, 0)

    def weights(self, step: Value) -> Weights:
        return Weights(0.0, 1.0, eps=self.eps)


@dataclass(frozen=True)
class WhileInRange(OnMoments):
    """`rule` on moments. It plays NaN in a round where `v` nears the ends of a float32."""

    rule: DiscountedFTRL

    def weights(self, step: Value) -> Weights:
        return self.rule.weights(step)

    def play(self, state: Any) -> Value:
        v, least = state.exp_avg_sq, ops.where(state.exp_avg == 0, 0.0, 1e-28)
        return ops.where(v < least, math.nan, super().play(state) + (v - v))  # inf - inf is NaN
