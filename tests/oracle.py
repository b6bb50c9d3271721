"""LSAC's update, written plainly from the equations: float32, one chain and one critic at a time.

It shares no code with the agent. It draws its random numbers in the agent's order, so after the same
torch.manual_seed both see the same batches and noise.
"""

import math
from itertools import product

import torch
import torch.nn.functional as F


def apply_network(weights, x, frequency=0.0):
    x = torch.cat([x, torch.ones_like(x[:, :1])], 1)
    if frequency:
        first, *weights = weights
        x = torch.sin(frequency * math.sqrt(first.shape[1]) * x @ first / first.norm())
    for weight in weights[:-1]:
        x = x @ weight
        x = torch.relu(x / (x.square().mean(1, keepdim=True) + torch.finfo().eps).sqrt())
    return x @ weights[-1]


def apply_policy(weights, obs, noise):
    mean, raw = apply_network(weights, obs).chunk(2, 1)
    normal = torch.distributions.Normal(mean, (-5 + 7 * (raw.tanh() + 1) / 2).exp(), validate_args=False)
    u = normal.loc + normal.scale * noise
    jacobian = torch.distributions.TanhTransform().log_abs_det_jacobian(u, u.tanh())
    return u.tanh(), (normal.log_prob(u) - jacobian).sum(1)


def combine_twins(q1, q2, sparsity):
    return (q1 + q2) / 2 - (1 - sparsity) * (q1 - q2).abs() / 2


class Oracle:
    def __init__(self, agent):
        """Starts from a copy of a new agent's weights and buffers."""

        def unstack(net, *index):
            return [weight[index].detach().clone().requires_grad_() for weight in net.weights]

        self.args, self.device = agent.args, agent.device
        self.chains = range(self.args.num_chains)
        self.groups = [list(self.chains)] if self.args.shared_target else [[c] for c in self.chains]
        self.grad_norms = {}
        self.pairs = [(c, k) for c in self.chains for k in (0, 1)]
        self.stacked = list(agent.critic.weights)  # only for their shapes
        self.critics = {pair: unstack(agent.critic, *pair) for pair in self.pairs}
        self.targets = {pair: unstack(agent.target, *pair) for pair in self.pairs}
        self.m, self.v = ({p: [torch.zeros_like(w) for w in self.critics[p]] for p in self.pairs} for _ in "mv")
        self.mean_std = dict.fromkeys(self.pairs, 1.0)
        self.actors = [unstack(agent.actor, i) for i in range(agent.actor.count)]
        self.log_alphas = [value.detach().clone().requires_grad_() for value in agent.log_alpha]
        self.actor_adam = torch.optim.Adam(sum(self.actors, self.log_alphas), self.args.policy_lr)
        self.critic_adam = torch.optim.Adam(sum(self.critics.values(), []), self.args.q_lr)
        self.real = agent.real.rows[: agent.real.added_count].clone()
        self.synthetic = agent.synthetic.rows.clone()
        self.n, self.k = agent.scaler.widths[:2]
        observations = self.real[:, : self.n]
        self.obs_mean, self.obs_std = observations.mean(0), observations.std(0, correction=0)
        # The constant value that fits best, by least squares over all pairs of a reward and a termination flag.
        rewards = self.real[:, self.n + self.k, None].double()
        k = 1 - self.args.gamma * (1 - self.real[:, -1].double())
        best = (rewards * k).mean() / (k * k).mean()
        margin = 3 * (rewards - k * best).square().mean().sqrt() / (k * k).mean().sqrt()
        self.offset = float(F.softshrink(best, float(margin))) if self.args.center_rewards else 0.0
        self.unit = float((rewards - k * self.offset).square().mean().sqrt())

    def decode(self, rows):
        obs, action, reward, obs_delta, done = rows.split([self.n, self.k, 1, self.n, 1], 1)
        obs, next_obs = (((s - self.obs_mean) / self.obs_std).clamp(-10, 10) for s in (obs, obs + obs_delta))
        reward = reward + self.args.gamma * (1 - done) * self.offset - self.offset
        return obs, action, reward[:, 0] / self.unit, next_obs, done[:, 0]

    def apply_critic(self, networks, pair, obs, action):
        frequency = self.args.sine_frequency if pair[1] == 1 and self.n + self.k <= 10 else 0.0
        out = apply_network(networks[pair], torch.cat([obs, action], 1), frequency)
        return 10 * out[:, 0], F.softplus(out[:, 1]) + 1e-4

    def draw_real_rows(self, *shape):
        ages = torch.randint(2**62, (*shape, self.args.recency), device=self.device) % len(self.real)
        return self.real.flip(0)[ages.min(-1).values if self.real[:, -1].any() else ages[..., 0]]

    def measure_sparsity(self, rows):
        rewards = self.decode(rows)[2]
        return max(0.0, 1 - rewards.abs().mean().item()) if self.args.adapt_to_sparsity else 0.0

    def get_alpha(self, actor):
        return self.log_alphas[actor].detach().exp() if self.args.autotune else self.args.alpha / self.unit

    def compute_value(self, chain, obs, action, sparsity=0.0):
        return combine_twins(*(self.apply_critic(self.critics, (chain, k), obs, action)[0] for k in (0, 1)), sparsity)

    def sample_batches(self):
        """One batch for each group of chains that share a target."""
        args = self.args
        count = math.ceil(args.synthetic_ratio * args.batch_size)
        batches = list(self.draw_real_rows(len(self.groups), args.batch_size - count))
        if not count:
            return batches
        start = torch.randint(2**62, (1,), device=self.device)
        for g, chains in enumerate(self.groups):
            indices = (start + g * count + torch.arange(count, device=self.device)) % len(self.synthetic)
            if args.action_gradient_lr:
                obs, action, *_ = self.decode(self.synthetic[indices])
                action = action.clone().requires_grad_()
                value = sum(self.compute_value(c, obs, action) for c in chains) / len(chains)
                (gradient,) = torch.autograd.grad(value.sum(), action)
                moved = (action.detach() + args.action_gradient_lr * gradient).clamp(-1, 1)
                self.synthetic[indices, self.n : self.n + self.k] = moved
            batches[g] = torch.cat([batches[g], self.synthetic[indices]])
        return batches

    @torch.no_grad()
    def compute_targets(self, chains, rows, action_noise, z):
        """y and y_z for a group of chains."""
        args, actor = self.args, chains[0] % len(self.actors)
        _, _, reward, next_obs, done = self.decode(rows)
        real = len(rows) - math.ceil(args.synthetic_ratio * len(rows))
        next_action, log_prob = apply_policy(self.actors[actor], next_obs, action_noise)
        sparsity = self.measure_sparsity(rows)
        values, stds = [], []
        for c in chains:
            (q1, std1), (q2, std2) = (self.apply_critic(self.targets, (c, k), next_obs, next_action) for k in (0, 1))
            values.append(combine_twins(q1, q2, sparsity))
            stds.append(torch.where(q1 <= q2, std1, std2))
        next_q, next_std = sum(values) / len(chains), sum(stds) / len(chains)
        if len(chains) > 1 and real:
            u = sum((value - next_q) ** 2 for value in values).sqrt()[:real]
            rewards, terminations = self.real[:, self.n + self.k], self.real[:, -1]
            goal_count = min(terminations.sum(), rewards.sum() ** 2 / rewards.square().sum())
            scale = sparsity**2 / (1 + goal_count / 50) if args.adapt_to_sparsity else 1
            reward[:real] += args.exploration_bonus * scale * (u / u.mean() - 1)
        if args.bound_synthetic and real:
            next_q[real:] = next_q[real:].clamp(next_q[:real].min(), next_q[:real].max())
        y = reward + args.gamma * (1 - done) * (next_q - self.get_alpha(actor) * log_prob)
        y_z = reward + args.gamma * (1 - done) * (next_q + z * next_std - self.get_alpha(actor) * log_prob)
        return y, y_z

    def set_gradients(self, pair, rows, y, y_z):
        """Set one critic's clipped gradients."""
        args = self.args
        obs, action, *_ = self.decode(rows)
        q, std = self.apply_critic(self.critics, pair, obs, action)
        with torch.no_grad():
            dq, dstd = -2 * (y - q), torch.zeros_like(std)
            if args.distributional:
                bar = self.mean_std[pair] = (1 - args.tau) * self.mean_std[pair] + args.tau * std.mean()
                e = (y_z - q).clamp(-3 * bar, 3 * bar)
                dq = -(bar**2 + 0.1) * (y - q) / (std**2 + 0.1)
                dstd = -(bar**2 + 0.1) * (e**2 - std**2) / (std**3 + 0.1)
            real = len(rows) - math.ceil(args.synthetic_ratio * len(rows))
            if args.weight_synthetic and 0 < real < len(rows):
                row_weight = min(1, F.mse_loss(q[:real], y[:real]) / F.mse_loss(q[real:], y[real:]))
                dq[real:] *= row_weight
                dstd[real:] *= row_weight
        grads = torch.autograd.grad([q, std], self.critics[pair], [dq / len(q), dstd / len(q)])
        for weight, grad in zip(self.critics[pair], grads, strict=True):
            weight.grad = grad
        self.grad_norms[pair] = torch.nn.utils.clip_grad_norm_(self.critics[pair], args.max_grad_norm)

    @torch.no_grad()
    def step_langevin(self):
        eta, beta, a = self.args.q_lr, self.args.inverse_temperature, self.args.bias_factor
        for layer, stacked in enumerate(self.stacked):
            epsilon = torch.randn(stacked.shape, device=self.device) if beta < math.inf else torch.zeros_like(stacked)
            for pair in self.pairs:
                psi, m, v = self.critics[pair][layer], self.m[pair][layer], self.v[pair][layer]
                m.mul_(0.9).add_(0.1 * psi.grad)
                v.mul_(0.999).add_(0.001 * psi.grad**2)
                psi += -eta * (psi.grad + a * m / (v + 1e-16).sqrt()) + math.sqrt(2 * eta / beta) * epsilon[pair]

    def update_critics(self):
        args, batches = self.args, self.sample_batches()
        shape = len(self.groups), args.batch_size
        action_noise = torch.randn(*shape, self.k, device=self.device)
        z = (torch.randn if args.distributional else torch.zeros)(*shape, device=self.device)
        for g, chains in enumerate(self.groups):
            y, y_z = self.compute_targets(chains, batches[g], action_noise[g], z[g].clamp(-3, 3))
            for pair in product(chains, (0, 1)):
                self.set_gradients(pair, batches[g], y, y_z)
        if args.critic_optimizer == "langevin":
            self.step_langevin()
        else:
            self.critic_adam.step()

    @torch.no_grad()
    def update_targets(self):
        for pair in self.pairs:
            for target, weight in zip(self.targets[pair], self.critics[pair], strict=True):
                target.mul_(1 - self.args.tau).add_(self.args.tau * weight)

    def update_actor(self):
        args = self.args
        batches = self.draw_real_rows(len(self.actors), args.batch_size)
        groups = self.groups
        if not args.shared_target and not args.actor_per_chain:
            groups = [[int(torch.randint(args.num_chains, (1,), device=self.device))]]
        noise = torch.randn(len(self.actors), args.batch_size, self.k, device=self.device)
        self.actor_adam.zero_grad()
        for i, chains in enumerate(groups):
            obs = self.decode(batches[i])[0]
            action, log_prob = apply_policy(self.actors[i], obs, noise[i])
            sparsity = self.measure_sparsity(batches[i])
            value = sum(self.compute_value(c, obs, action, sparsity) for c in chains) / len(chains)
            loss = self.get_alpha(i) * log_prob - value
            loss.mean().backward(inputs=self.actors[i])
            self.log_alphas[i].grad = -(log_prob.detach() - args.target_entropy_scale * self.k).mean()[None]
        self.actor_adam.step()

    def update(self, update_index):
        self.update_critics()
        if update_index % self.args.target_network_frequency == 0:
            self.update_targets()
        if update_index % self.args.policy_frequency == 0:
            self.update_actor()
