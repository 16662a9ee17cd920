"""Optuna search spaces. A space only suggests parameters; `convert_params` maps them to constructor arguments."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypedDict

if TYPE_CHECKING:
    from optuna import Trial


class TrialContext(TypedDict, total=False):
    """The properties of the base hyperparameters that the spaces depend on. The keys are stored in Optuna studies."""

    policy: str | None
    tunes_shape: bool  # whether the architecture is searched
    has_action_noise: bool
    has_own_buffer: bool  # whether `replay_buffer_class` is set
    has_replay: bool
    natural: bool
    normalize_steps: bool
    preconditioned: bool
    baseline: bool
    target_networks: bool


SearchSpace = Callable[["Trial", TrialContext], None]

_CONTEXT_ATTRIBUTE = "sb3_dpg base"
_NET_ARCHS = {"32": [32], "128": [128], "64-64": [64, 64], "256-256": [256, 256], "400-300": [400, 300]}
_MLP_POLICIES = ("MlpPolicy", "MultiInputPolicy")
_TUNED_POLICY_KWARGS = {"net_arch", "input_gain", "features_kwargs"}
_TUNED_FEATURES_KWARGS = {"n_tiles", "n_tilings"}
_CONTEXT_FLAGS = ("natural", "normalize_steps", "preconditioned", "baseline", "target_networks")


def set_trial_context(trial: "Trial", hyperparams: dict[str, Any]) -> None:
    """Store the `TrialContext` of the base `hyperparams` as a user attribute of `trial`."""
    policy, policy_kwargs = hyperparams.get("policy"), hyperparams.get("policy_kwargs") or {}
    # A trial's `policy_kwargs` replace the base ones, so the architecture is fixed if those have any other key.
    tune_architecture = (
        isinstance(policy_kwargs, dict)
        and set(policy_kwargs) <= _TUNED_POLICY_KWARGS
        and set(policy_kwargs.get("features_kwargs", ())) <= _TUNED_FEATURES_KWARGS
    )
    context = TrialContext(
        policy=getattr(policy, "__name__", policy),
        tunes_shape=tune_architecture,
        has_action_noise=bool(hyperparams.get("action_noise") or hyperparams.get("noise_type")),
        has_replay=bool(hyperparams.get("buffer_size")),
        has_own_buffer="replay_buffer_class" in hyperparams,
    )
    flags = {name: hyperparams[name] for name in _CONTEXT_FLAGS if name in hyperparams}
    trial.set_user_attr(_CONTEXT_ATTRIBUTE, {**context, **flags})


def sample_hyperparams(search_space: SearchSpace, trial: "Trial", *_: Any) -> dict[str, Any]:
    """Sample constructor arguments. With `search_space` bound, it has the signature of a Zoo sampler."""
    search_space(trial, trial.user_attrs.get(_CONTEXT_ATTRIBUTE, {}))
    return convert_params(trial.params)


def convert_params(params: dict[str, Any]) -> dict[str, Any]:
    """Convert the `params` of a trial of any search space to constructor arguments."""
    hyperparams = dict(params)
    policy_kwargs: dict[str, Any] = {}
    # Only the trials of a preconditioned search name that argument. Format 1 studies predate it.
    if hyperparams.keys() & {"vf_learning_rate", "trace_decay"} and "n_tiles" not in hyperparams:
        hyperparams.setdefault("preconditioned", False)
    if "critic_l2" in hyperparams and "decoupled_weight_decay" not in hyperparams:  # likewise
        hyperparams["decoupled_weight_decay"] = False
    if "width" in hyperparams:
        policy_kwargs["net_arch"] = 2 * [hyperparams.pop("width")]
    if "one_minus_gamma" in hyperparams:
        hyperparams["gamma"] = 1 - hyperparams.pop("one_minus_gamma")
    if "n_tiles" in hyperparams:
        policy_kwargs["features_kwargs"] = {name: hyperparams.pop(name) for name in ("n_tilings", "n_tiles")}
    if "net_arch" in hyperparams:
        policy_kwargs["net_arch"] = _NET_ARCHS[hyperparams.pop("net_arch")]
    if "input_gain" in hyperparams:
        policy_kwargs["input_gain"] = hyperparams.pop("input_gain")
    return hyperparams | ({"policy_kwargs": policy_kwargs} if policy_kwargs else {})


def _suggest_learning_rate(trial: "Trial", context: TrialContext, name: str, low: float, high: float) -> None:
    """Suggest from [low, high], or from a lower range if steps are not normalised by the number of active features."""
    is_normalized = context.get("normalize_steps", True)
    trial.suggest_float(name, low if is_normalized else low / 100, high if is_normalized else high / 5, log=True)


def _suggest_online_params(trial: "Trial", context: TrialContext) -> None:
    if not context.get("has_action_noise"):
        trial.suggest_float("noise_std", 0.1, 3.0, log=True)
    trial.suggest_float("one_minus_gamma", 0.001, 0.1, log=True)
    if context.get("tunes_shape") and context["policy"] == "LinearPolicy":
        trial.suggest_categorical("n_tilings", [8, 16, 32])
        trial.suggest_int("n_tiles", 4, 12)
    elif context.get("tunes_shape") and context["policy"] in _MLP_POLICIES:
        trial.suggest_categorical("net_arch", ["32", "128"])
        trial.suggest_float("input_gain", 0.4, 3.0, log=True)


def _is_preconditioned(context: TrialContext) -> bool:
    """Return whether a class that has `preconditioned_defaults` uses them in this search."""
    is_default = context.get("normalize_steps", True) and not (context.get("natural") or context.get("has_replay"))
    return context.get("policy") in _MLP_POLICIES and context.get("preconditioned", is_default)


def _suggest_preconditioned_params(trial: "Trial", context: TrialContext, critic_lr_name: str) -> None:
    trial.suggest_categorical("preconditioned", [True])
    trial.suggest_float(critic_lr_name, 0.02, 0.3, log=True)
    trial.suggest_float("one_minus_gamma", 0.001, 0.1, log=True)
    if not context.get("has_replay"):
        trial.suggest_float("trace_decay", 0.5, 0.95, step=0.05)
    if not context.get("has_action_noise"):
        trial.suggest_float("noise_std", 0.1, 1.0, log=True)
    if context.get("tunes_shape"):
        trial.suggest_categorical("width", [64, 128, 256])


def suggest_actor_critic_params(trial: "Trial", context: TrialContext) -> None:
    """Suggest the actor's and the critic's learning rates, and the parameters common to the online family."""
    is_linear, scale = context.get("policy") == "LinearPolicy", 0.03 if context.get("natural") else 1.0
    low, high = (1e-4, 0.5) if is_linear else (2e-4, 0.01)
    _suggest_learning_rate(trial, context, "learning_rate", low * scale, high * scale)
    _suggest_learning_rate(trial, context, "qf_learning_rate", 0.005, 1.0 if is_linear else 0.3)
    _suggest_online_params(trial, context)


def suggest_deterministic_ac_params(trial: "Trial", context: TrialContext) -> None:
    """Suggest the actor-critic parameters and `noise_correlation`."""
    suggest_actor_critic_params(trial, context)
    if not context.get("has_action_noise"):
        trial.suggest_categorical("noise_correlation", [0.0, 0.5, 0.9])


def suggest_copdac_params(trial: "Trial", context: TrialContext) -> None:
    """Suggest the deterministic actor-critic parameters and `vf_learning_rate`."""
    if _is_preconditioned(context):
        trial.suggest_float("learning_rate", 1e-3, 0.05, log=True)
        trial.suggest_float("qf_learning_rate", 0.003, 0.1, log=True)
        trial.suggest_float("action_penalty", 0.005, 0.3, log=True)
        _suggest_preconditioned_params(trial, context, "vf_learning_rate")
        return
    suggest_deterministic_ac_params(trial, context)
    _suggest_learning_rate(trial, context, "vf_learning_rate", 0.05, 1.0)


def suggest_copdac_gq_params(trial: "Trial", context: TrialContext) -> None:
    """Suggest COPDAC's parameters and `correction_learning_rate`."""
    suggest_copdac_params(trial, context)
    _suggest_learning_rate(trial, context, "correction_learning_rate", 1e-5, 0.03)


def suggest_stochastic_ac_params(trial: "Trial", context: TrialContext) -> None:
    """Suggest the actor-critic parameters and `trace_decay`."""
    if _is_preconditioned(context):
        trial.suggest_float("learning_rate", 1e-4, 0.005, log=True)
        _suggest_preconditioned_params(trial, context, "qf_learning_rate")
        return
    suggest_actor_critic_params(trial, context)
    trial.suggest_float("trace_decay", 0.0, 0.9, step=0.1)


def suggest_reinforce_params(trial: "Trial", context: TrialContext) -> None:
    """Suggest the learning rates of the policy and its baseline, and the parameters common to the online family."""
    _suggest_learning_rate(trial, context, "learning_rate", 1e-3, 10.0)
    if context.get("baseline", True):
        _suggest_learning_rate(trial, context, "qf_learning_rate", 0.05, 10.0)
    _suggest_online_params(trial, context)


def suggest_bandit_params(trial: "Trial", context: TrialContext) -> None:
    """Suggest `learning_rate` and `noise_std`."""
    trial.suggest_float("learning_rate", 1e-6, 1.0, log=True)
    if not context.get("has_action_noise"):
        trial.suggest_float("noise_std", 1e-4, 0.3, log=True)


def _suggest_deep_params(trial: "Trial", context: TrialContext) -> None:
    trial.suggest_float("learning_rate", 3e-5, 3e-3, log=True)
    trial.suggest_float("qf_learning_rate", 1e-4, 3e-3, log=True)
    trial.suggest_float("one_minus_gamma", 0.002, 0.05, log=True)
    trial.suggest_categorical("batch_size", [64, 128, 256])
    if context.get("target_networks", True):
        trial.suggest_float("tau", 0.001, 0.05, log=True)
    if context.get("tunes_shape"):
        trial.suggest_categorical("net_arch", ["64-64", "256-256", "400-300"])


def suggest_ddpg_params(trial: "Trial", context: TrialContext) -> None:
    """Suggest the parameters common to the deep family, the critic's weight decay and `ou_sigma`."""
    _suggest_deep_params(trial, context)
    trial.suggest_categorical("critic_l2", [0.0, 1e-4, 1e-2])
    trial.suggest_categorical("decoupled_weight_decay", [True, False])
    if not context.get("has_action_noise"):
        trial.suggest_float("ou_sigma", 0.05, 0.6, log=True)


def suggest_td3_params(trial: "Trial", context: TrialContext) -> None:
    """Suggest the parameters common to the deep family, the sampling options and the exploration noise."""
    _suggest_deep_params(trial, context)
    if not context.get("has_own_buffer"):
        trial.suggest_categorical("n_steps", [1, 2, 3, 5])
        trial.suggest_categorical("n_step_fraction", [0.125, 1.0])
        trial.suggest_float("recency", 1.0, 4.0)
    if not context.get("has_action_noise"):
        trial.suggest_float("noise_std", 0.05, 0.6, log=True)
        if not context.get("has_own_buffer"):  # a given `noise_std` would otherwise disable it
            trial.suggest_categorical("sparse_noise_std", [0.0, 1.0])
