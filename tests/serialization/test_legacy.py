"""Files of formats 1 and 2, which earlier releases wrote, open through the restricted unpickler."""

import base64
import json
import pickle
import sys

import cloudpickle
import numpy as np
import pytest
import torch
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

import sb3_dpg
from sb3_dpg import COPDAC, BatchNormDDPG, LayerNormTD3
from sb3_dpg.deep.networks import Actor, Critic
from sb3_dpg.serialization.archive import PickleRequiredError
from sb3_dpg.serialization.unpickler import RestrictedUnpickler
from tests.helpers import (
    DEEP_CLASSES,
    ImageObsEnv,
    PointMassEnv,
    assert_finite,
    assert_same_weights,
    make_point_mass_vec_env,
)
from tests.serialization import custom_classes
from tests.serialization.helpers import (
    BUFFER_ARRAY_NAMES,
    DATA_DIRECTORY,
    CreateFileOnUnpickle,
    assert_same_transitions,
    encode_npy,
    make_copdac,
    make_td3,
    read_manifest,
    read_members,
    reload_model,
    replace_members,
    save_to_memory,
)

FORMAT_1, FORMAT_2 = DATA_DIRECTORY / "format1", DATA_DIRECTORY / "format2"
ACTIONS = {directory: json.loads((directory / "actions.json").read_text()) for directory in (FORMAT_1, FORMAT_2)}
"""The actions that the release that wrote each file predicts for its "observations"."""
RESUMED_ACTIONS = json.loads((FORMAT_2 / "resumed_actions.json").read_text())
"""The action of release 0.2.3 for the last observation, after the steps in `resume_model`."""
OBSERVATIONS = np.array(ACTIONS[FORMAT_2]["observations"], np.float32)
RUNS_FIXTURE_BYTECODE = sys.version_info[:2] == (3, 11)


def load_model(path, env=None, **kwargs):
    algorithm_class = getattr(sb3_dpg, read_manifest(path)["kind"].removesuffix(" model"))
    return algorithm_class.load(path, env, "cpu", **kwargs)


def resume_model(name):
    """Load the model `name` and its replay buffer, and train it for 20 steps."""
    path = DATA_DIRECTORY / f"{name}.zip"
    env = make_point_mass_vec_env(2 if path.stem.startswith(("ou_noise", "included")) else 1)
    if path.stem == "ou_noise":
        env = VecNormalize(env)
    elif path.stem == "her":
        env = BitFlippingEnv(3, continuous=True, max_steps=3)
        env._obs_space.seed(0)
    model = load_model(path, env, allow_pickle=path.stem == "lambda_schedule")
    if path.with_suffix(".pkl").exists() and not path.stem.startswith("included"):
        model.load_replay_buffer(path.with_suffix(".pkl"))
    return model.learn(20, reset_num_timesteps=False)


def replace_attribute(path, name, pickled):
    data = json.loads(read_members(path)["data"]) | {name: {":serialized:": base64.b64encode(pickled).decode()}}
    return replace_members(path, {"data": json.dumps(data)})


def assert_actions(predictor, directory, name):
    actions, _ = predictor.predict(np.array(ACTIONS[directory]["observations"]), deterministic=True)
    np.testing.assert_allclose(actions, ACTIONS[directory][name], atol=1e-5)


@pytest.mark.parametrize(
    "path", sorted(DATA_DIRECTORY.glob("format[12]/*.policy")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_model_and_policy_predict_the_recorded_actions(path):
    model = load_model(path.with_suffix(".zip"), PointMassEnv())
    for predictor in (model, type(model.policy).load(path, "cpu"), reload_model(model)):
        assert_actions(predictor, path.parent, path.stem)
    assert model.get_vec_normalize_stats() is None
    old_names = {"policy_options", "fit_size", "_left_envs_at", "_is_counted_afresh"}
    assert not old_names & vars(model).keys() and model._last_monitor_counters
    kwargs = {"preconditioned": False} if model.family == "online" else {}
    new_model = type(model)(type(model.policy), PointMassEnv(), **kwargs)
    assert model.get_state_arrays().keys() == new_model.get_state_arrays().keys()
    if model.buffer_size:
        model.load_replay_buffer(path.with_suffix(".pkl"))
        assert model.replay_buffer.size() == 60
    assert_finite(model.learn(10, reset_num_timesteps=False))
    assert model.num_timesteps == 70


def test_export_requires_the_vec_normalize_that_the_file_lacks():
    model, env = load_model(FORMAT_2 / "ou_noise.zip"), VecNormalize(make_point_mass_vec_env(2))
    for export in (model.export_policy, model.policy.exportable, reload_model(model).export_policy):
        with pytest.raises(ValueError, match="VecNormalize"):
            export()
    with pytest.warns(UserWarning, match="VecNormalize.load"):
        model.set_env(env)
    env.reset()
    assert load_model(FORMAT_2 / "ou_noise.zip", env).export_policy() and model.policy.exportable("normalized")


def test_vec_normalize_is_inferred_for_model_without_buffer():
    path = FORMAT_2 / "COPDAC_mlp.zip"
    data = json.loads(read_members(path)["data"])
    data["policy_kwargs"]["observation_scaling"] = "running"
    assert COPDAC.load(replace_members(path, {"data": json.dumps(data)})).get_vec_normalize_stats().is_missing


@pytest.mark.parametrize("name", RESUMED_ACTIONS)
def test_resumed_model_matches_the_old_release(name):
    if name.endswith("lambda_schedule") and not RUNS_FIXTURE_BYTECODE:
        pytest.skip("requires Python 3.11")
    model = resume_model(name)
    np.testing.assert_allclose(model.predict(model._last_obs, deterministic=True)[0], RESUMED_ACTIONS[name], atol=1e-3)


@pytest.mark.parametrize("directory", [FORMAT_1, FORMAT_2], ids=lambda directory: directory.name)
def test_ddpg_keeps_its_weight_decay_and_batch_norm_options(directory):
    old_model = load_model(directory / "BatchNormDDPG.zip")
    for model in (old_model, reload_model(old_model)):
        assert (model.decoupled_weight_decay, model.critic_l2, model.l2_scope) == (False, 0.01, "all")
        assert (model.target_statistics, model.dq_da_statistics) == ("batch", "batch")
        assert model.critic.heads[0].input_norm.momentum == 0.01


@pytest.mark.parametrize("directory", [FORMAT_1, FORMAT_2], ids=lambda directory: directory.name)
def test_td3_keeps_its_exploration(directory):
    td3 = load_model(directory / "LayerNormTD3.zip")
    assert td3.sparse_noise_std == td3.averaging_window == 0
    assert td3.recency == td3.n_step_fraction == 1


@pytest.mark.parametrize("algorithm_class", DEEP_CLASSES)
def test_actor_critic_and_parameters_load(algorithm_class):
    path = FORMAT_2 / algorithm_class.__name__
    model = algorithm_class.load(path, device="cpu")
    assert_actions(Actor.load(path.with_suffix(".actor"), "cpu"), FORMAT_2, path.name)
    inputs = torch.as_tensor(OBSERVATIONS), torch.ones(4, 2)
    # A critic file of this format holds no reward statistics, so its Q-values stay in scaled units.
    expected = [model.critic.reward_scaler.scale * q_values for q_values in model.critic(*inputs)]
    torch.testing.assert_close(list(Critic.load(path.with_suffix(".critic"), "cpu")(*inputs)), expected)
    new_model = algorithm_class("MlpPolicy", PointMassEnv(), policy_kwargs=model.policy_kwargs, device="cpu")
    new_model.set_parameters(path)
    assert_same_weights(new_model, model)


@pytest.mark.parametrize("algorithm_class", [COPDAC, BatchNormDDPG])
def test_raw_state_dict_loads(algorithm_class):
    name = algorithm_class.__name__
    model = algorithm_class.load(FORMAT_2 / name)
    model = algorithm_class(type(model.policy), PointMassEnv(), policy_kwargs=model.policy_kwargs)
    state_dict = torch.load(FORMAT_2 / f"{name}.state_dict", weights_only=True)
    old_keys = list(state_dict)
    model.policy.load_state_dict(state_dict)
    assert_actions(model, FORMAT_2, name)
    assert list(state_dict) == old_keys


def test_pixel_actor_and_buffer_load():
    images = np.stack([ImageObsEnv().observation(point) for point in OBSERVATIONS])
    actions, _ = Actor.load(FORMAT_2 / "pixels.actor", "cpu").predict(images)
    np.testing.assert_allclose(actions, ACTIONS[FORMAT_2]["pixels"], atol=1e-5)
    model = make_td3(ImageObsEnv(), "CnnPolicy", gradient_steps=0, buffer_size=100).learn(10)
    expected, index = model.replay_buffer, (np.arange(10), np.zeros(10, int))
    model.load_replay_buffer(FORMAT_2 / "pixels.pkl")
    assert model.replay_buffer.size() == 20 and 19 in model.replay_buffer.next_observations.boundary_observations
    # The seed decides the 10 warm-up steps, so they equal those in the file.
    for name in BUFFER_ARRAY_NAMES:
        np.testing.assert_array_equal(getattr(model.replay_buffer, name)[index], getattr(expected, name)[index])


def test_both_buffer_formats_hold_the_same_transitions():
    model, buffers = make_td3(), []
    for directory in (FORMAT_1, FORMAT_2):
        model.load_replay_buffer(directory / "LayerNormTD3.pkl")
        buffers.append(model.replay_buffer)
    for name in BUFFER_ARRAY_NAMES:
        np.testing.assert_array_equal(*(getattr(buffer, name) for buffer in buffers))


def test_included_buffer_matches_the_buffer_file():
    model = LayerNormTD3.load(FORMAT_2 / "included_shared_buffer")
    included = model.replay_buffer
    model.load_replay_buffer(FORMAT_2 / "included_shared_buffer", truncate_last_traj=False)
    assert included.size() == 15
    assert_same_transitions(included, model.replay_buffer)


def test_custom_extractor_keeps_its_own_names():
    actor = Actor.load(FORMAT_2 / "custom_classes.actor", "cpu")
    assert_actions(actor, FORMAT_2, "custom_classes")
    assert type(actor.features_extractor) is custom_classes.TiedExtractor
    assert actor.features_extractor.layers[0] is actor.features_extractor.layers[2]


def test_opaque_extractor_requires_pickle():
    with pytest.raises(ValueError, match=r"'features_extractor'.*Scaler.*allow_pickle=True"):
        Actor.load(FORMAT_2 / "opaque_extractor.actor")
    assert_actions(Actor.load(FORMAT_2 / "opaque_extractor.actor", allow_pickle=True), FORMAT_2, "opaque_extractor")


def test_lambda_schedule_requires_pickle_or_a_replacement():
    path = FORMAT_2 / "lambda_schedule"
    with pytest.raises(ValueError, match=r"'learning_rate'.*lambda.*allow_pickle=True"):
        COPDAC.load(path)
    if RUNS_FIXTURE_BYTECODE:
        assert reload_model(COPDAC.load(path, allow_pickle=True)).learning_rate(0.5) == 0.005
    # The Zoo's `enjoy` and `train -i` pass these.
    assert COPDAC.load(path, custom_objects={"learning_rate": 0.0, "lr_schedule": lambda _: 0.0}).learning_rate == 0
    assert COPDAC.load(path, learning_rate=0.1).learning_rate == 0.1


@pytest.mark.filterwarnings("ignore:.*saved as a pickle")
def test_bytecode_of_other_python_version_is_rejected(monkeypatch, tmp_path):
    model = COPDAC("LinearPolicy", PointMassEnv())
    model.transform = lambda value: 2 * value
    model.save(tmp_path / "model")
    assert COPDAC.load(tmp_path / "model", allow_pickle=True).transform(2) == 4
    monkeypatch.setattr("sysconfig.get_python_version", lambda: "3.99")
    for path in (FORMAT_2 / "lambda_schedule", tmp_path / "model"):
        with pytest.raises(ValueError, match=r"bytecode for Python 3\.1\d"):
            COPDAC.load(path, allow_pickle=True)
    assert COPDAC.load(FORMAT_2 / "lambda_schedule", learning_rate=0.1, allow_pickle=True).learning_rate == 0.1


def test_class_from_main_loads_by_name(monkeypatch):
    activation_class = type("ScriptActivation", (nn.ReLU,), {"__module__": "__main__"})
    policy_kwargs = {"activation_fn": activation_class, "net_arch": [16, 12]}
    file = replace_attribute(FORMAT_2 / "LayerNormTD3.zip", "policy_kwargs", cloudpickle.dumps(policy_kwargs))
    with pytest.raises(ValueError, match=r"ScriptActivation.*allow_pickle=True"):
        LayerNormTD3.load(file)
    monkeypatch.setattr(sys.modules["__main__"], "ScriptActivation", activation_class, raising=False)
    assert LayerNormTD3.load(file).policy.activation_fn is activation_class


def test_missing_array_raises():
    with pytest.raises(ValueError, match="'train_stats' is missing"):
        COPDAC.load(replace_members(FORMAT_2 / "COPDAC.zip", {"sb3_dpg/tally": None}))


@pytest.mark.parametrize("location", ["data", "policy.pth", "set_parameters", "policy file", "buffer file"])
def test_pickle_does_not_run(location, tmp_path):
    payload = CreateFileOnUnpickle(marker := tmp_path / "marker")
    model, path = make_copdac(buffer_size=10), FORMAT_2 / "COPDAC.zip"
    torch_file = save_to_memory(lambda file: torch.save({"weights": payload}, file)).getvalue()
    header = {"format": 2, "kind": "online LinearPolicy"}
    payload_array = encode_npy(np.frombuffer(pickle.dumps(payload), np.uint8))
    load, file = {
        "data": (COPDAC.load, replace_attribute(path, "notes", pickle.dumps(payload))),
        "policy.pth": (COPDAC.load, replace_members(path, {"policy.pth": torch_file})),
        "set_parameters": (model.set_parameters, replace_members(path, {"policy.pth": torch_file})),
        "policy file": (
            type(model.policy).load,
            save_to_memory(lambda file: torch.save(header | {"data": {"features": payload}}, file)),
        ),
        "buffer file": (
            make_td3().load_replay_buffer,
            replace_members(FORMAT_2 / "custom_classes.pkl", {"sb3_dpg/pickle": payload_array}),
        ),
    }[location]
    with pytest.raises(ValueError, match="allow_pickle=True"):
        load(file)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("pickled", "message"),
    [
        (b"\x80\x04)" + b"\x85" * 200_000 + b".", "nesting limit"),
        (b"\x80\x04)" + b"q\x00h\x00\x86" * 60 + b".", "exceeds the limit"),
        (b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b".", "Cannot load 'notes'"),
        (b"\x80\x04]r\xff\xff\xff\x7fh\x05.", "Cannot load 'notes'"),
        (b"\x80\x04]q\x00h\x00a.", "reference cycle"),
    ],
    ids=["deep nesting", "exponential expansion", "huge length", "huge memo index", "cycle"],
)
def test_malformed_pickle_raises(pickled, message):
    with pytest.raises(ValueError, match=message):
        COPDAC.load(replace_attribute(FORMAT_2 / "COPDAC.zip", "notes", pickled))


def test_tensor_larger_than_its_storage_raises():
    torch_file = save_to_memory(lambda file: torch.save({"weights.actor": torch.zeros(1).expand(10**12)}, file))
    with pytest.raises(ValueError, match="exceeds the limit"):
        COPDAC.load(replace_members(FORMAT_2 / "COPDAC.zip", {"policy.pth": torch_file.getvalue()}))


@pytest.mark.parametrize("name", ["included_buffer", "included_shared_buffer"])
def test_trusted_unpickler_migrates_the_default_buffer(name, monkeypatch):
    def raise_pickle_required(*_):
        raise PickleRequiredError("forced")

    expected = load_model(FORMAT_2 / f"{name}.zip").replay_buffer
    monkeypatch.setattr(RestrictedUnpickler, "build", raise_pickle_required)
    actual = load_model(FORMAT_2 / f"{name}.zip", allow_pickle=True).replay_buffer
    assert type(actual) is type(expected)
    assert_same_transitions(actual, expected)
