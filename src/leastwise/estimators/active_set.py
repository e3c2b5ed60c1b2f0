"""Minimise w'Gw / 2 - c'w + l1 |w|₁ + l2 |w|² / 2 by an active-set method.

With the signs fixed the objective is quadratic, so one linear solve gives the step. Weights enter the active set when
they violate the optimality conditions and leave it when they reach zero, until those conditions hold.
"""

import numpy as np

from leastwise.errors import LeastwiseError

_TOLERANCE = 1e-12
_DAMPING = 1e-13  # in a singular system, extends the step along the null space until a weight reaches zero


def solve_elastic_net(
    gram: np.ndarray, target_covariances: np.ndarray, l1: float, l2: float, initial_weights: np.ndarray
) -> np.ndarray:
    weights = initial_weights.copy()
    gradient_scale = np.max(np.abs(target_covariances), initial=0.0)
    may_activate = True
    for _ in range(200 + 50 * len(target_covariances)):
        active = weights != 0
        negative_gradient = target_covariances - gram @ weights - l2 * weights
        signs = np.sign(np.where(active, weights, negative_gradient))
        negative_subgradient = negative_gradient - l1 * signs
        violations = np.where(active, np.abs(negative_subgradient), np.abs(negative_gradient) - l1)
        tolerance = _TOLERANCE * gradient_scale + 1e-14 * np.abs(weights).sum()
        if violations.max(initial=0.0) <= tolerance:
            return weights
        if may_activate or violations[active].max(initial=0.0) <= tolerance:
            entering = np.argsort(-violations * ~active)[: 8 + active.sum() // 4]
            active[entering[violations[entering] > tolerance]] = True

        while True:  # a weight becomes active only if its step has the sign in `signs`
            active_indices = np.flatnonzero(active)
            step = _solve_damped(
                gram.take(active_indices, 0).take(active_indices, 1), l2, negative_subgradient[active_indices]
            )
            has_wrong_sign = (weights[active_indices] == 0) & (step * signs[active_indices] <= 0)
            if not has_wrong_sign.any():
                break
            active[active_indices[has_wrong_sign]] = False

        current = weights[active_indices]
        crossing = step * current < 0
        zero_crossings = np.full(len(active_indices), np.inf)  # the step size at which each weight is zero
        zero_crossings[crossing] = -current[crossing] / step[crossing]
        step_size = zero_crossings.min(initial=1.0)
        weights[active_indices] = np.where(zero_crossings <= step_size, 0.0, current + step_size * step)
        may_activate = step_size == 1  # after a partial step, re-optimise the active set first
    raise LeastwiseError("The penalised fit did not reach its optimum. Use a larger alpha, or fewer collinear terms.")


def _solve_damped(system: np.ndarray, l2: float, negative_subgradient: np.ndarray) -> np.ndarray:
    from scipy.linalg.lapack import dposv

    damping = _DAMPING
    while True:
        damped = system.copy()
        damped.flat[:: len(system) + 1] += l2 + damping
        _, step, failed = dposv(damped.T, negative_subgradient, lower=True, overwrite_a=True)
        if not failed:
            return step
        damping *= 100
