"""Sampled selection in plain float64, for one KV head of one query token, as in oracle.py."""

import math

import numpy as np
import torch

import oracle

LEAST_SHARE = 2.0**-100
LEAST_LOT = 2.0**-24


def lots(layer, kv_head, positions):
    seed = oracle.scramble(oracle.scramble(layer) + np.uint64(kv_head))
    positions = np.asarray(positions, np.uint64)
    factors = np.array([1, 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D], np.uint64)[positions % 4]
    return ((oracle.scramble(seed + positions // 4 * 4) * factors % 2**32 >> 8) + 1) * LEAST_LOT


def log_chance(lead, sigma):
    """Of being drawn, for a true share of exp(lead) times the bar."""

    def log_phi(x):
        return torch.special.log_ndtr(torch.tensor(x)).numpy()

    sigma = np.maximum(sigma, 1e-6)
    below_bar = lead + sigma**2 / 2 + log_phi(-lead / sigma - sigma)
    return np.logaddexp(log_phi(lead / sigma), below_bar).clip(math.log(LEAST_LOT), 0)


class Draw:
    """Attributes:
    fixed: The positions that are always read.
    stripes: Each one's positions.
    drawn: How many each takes.
    log_priorities: By position, up to the end of the view.
    """

    def __init__(self, query, k, stored, plan, kv_head, layer=0, first_head=0):
        self.query, self.k, self.stored, self.kv_head = query, k, stored, kv_head
        view = np.array(plan.view)
        always = (view < plan.sinks) | (view >= plan.view.stop - plan.recent)
        self.fixed, candidates = view[always], view[~always]
        rest = plan.budget - plan.sinks - plan.recent
        count = math.ceil(rest / 128)
        self.drawn = rest // count
        self.stripes = [candidates[candidates // oracle.GROUP % count == s] for s in range(count)]
        self.stripes = [stripe for stripe in self.stripes if len(stripe) > 0]

        fixed_mass = oracle.log_sum_exp(query.exact(k, kv_head, self.fixed), 1)
        estimated = query.estimated(stored, kv_head)
        self.log_priorities = np.full(plan.view.stop, -np.inf)
        self.log_priorities[self.fixed] = np.inf
        self._log_totals = []
        for stripe in self.stripes:
            x, groups = estimated[:, stripe - stored.start], stripe // oracle.GROUP
            surveyed = np.sort(x[:, (groups - groups[0]) // count % 8 == 0], 1)
            surveyed[:, :-1] += math.log(8 * count)
            log_total = np.logaddexp(fixed_mass, oracle.log_sum_exp(surveyed, 1))[:, None]
            shares = np.exp(np.minimum(0, x - log_total)).sum(0).clip(LEAST_SHARE)
            self.log_priorities[stripe] = np.log(shares / lots(layer, first_head + kv_head, stripe))
            self._log_totals.append(log_total)

    def tokens(self, priorities):
        """What is read, ascending, given these priorities by position."""
        best = [stripe[oracle.top_k(priorities[stripe], self.drawn)] for stripe in self.stripes]
        return np.sort(np.concatenate([self.fixed, *best]))

    def log_weights(self, tokens):
        """For these tokens, if they are the ones that were read."""
        result = np.zeros(len(tokens))
        for stripe, log_total in zip(self.stripes, self._log_totals, strict=True):
            own, left = np.isin(tokens, stripe), np.setdiff1d(stripe, tokens)
            if len(left) == 0:
                continue
            log_shares = self.query.exact(self.k, self.kv_head, tokens[own]) - log_total
            log_share = oracle.log_sum_exp(log_shares, 0)
            noise = (np.exp(log_shares - log_share) * self.query.noise(self.kv_head)).sum(0)
            magnitudes = self.stored.magnitudes[tokens[own] - self.stored.start, self.kv_head]
            lead = log_share - self.log_priorities[left].max()
            result[own] = -log_chance(lead, np.sqrt(noise) * magnitudes)
        return result
