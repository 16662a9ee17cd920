"""The deep family on a GPU, against the CPU. These are skipped without one."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from sb3_dpg import COPDAC, DivergenceError, LayerNormTD3
from tests.deep.test_drop_in import SCRIPTS
from tests.helpers import DEEP_CLASSES, PointMassEnv, assert_same_weights, compute_mean_return, make_small_model

pytestmark = pytest.mark.gpu
parametrize_algorithms = pytest.mark.parametrize("algorithm_class", DEEP_CLASSES)


@pytest.fixture(autouse=True)
def use_deterministic_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@parametrize_algorithms
def test_predict_with_any_batch_size_dtype_and_thread(algorithm_class):
    model, rng = make_small_model(algorithm_class, device="cuda").learn(30), np.random.default_rng(0)
    batches = [rng.normal(0, 2, (n, 2)).astype(dtype) for n in (4, 3, 1, 0, 256, 300) for dtype in (int, "f4", "f8")]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda observations: model.predict(observations)[0], batches))
    model.policy.cpu()
    for observations, actions in zip(batches, results, strict=True):
        np.testing.assert_allclose(actions, model.predict(observations)[0], atol=1e-5)


@parametrize_algorithms
def test_models_train_concurrently_in_threads(algorithm_class):
    with ThreadPoolExecutor(3) as threads:
        models = list(threads.map(lambda _: make_small_model(algorithm_class, device="cuda").learn(40), range(6)))
    for model in models:
        assert_same_weights(model, make_small_model(algorithm_class, device="cuda").learn(40))


@parametrize_algorithms
def test_freeing_one_model_leaves_the_graphs_of_another_valid(algorithm_class):
    kwargs = {"device": "cuda", "batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}}
    models = [make_small_model(algorithm_class, **kwargs).learn(30) for _ in range(2)]
    del models[0]
    gc.collect()
    torch.cuda.empty_cache()
    models[0].learn(10, reset_num_timesteps=False)
    assert_same_weights(models[0], make_small_model(algorithm_class, **kwargs).learn(40))


@parametrize_algorithms
def test_divergence_raises_and_keeps_weights_finite(algorithm_class):
    model = make_small_model(algorithm_class, device="cuda", qf_learning_rate=1e7)
    with pytest.raises(DivergenceError, match="learning_rate"):
        model.learn(300)
    assert all(param.isfinite().all() for param in model.policy.parameters())


@parametrize_algorithms
@pytest.mark.parametrize("script", [name for name in SCRIPTS if name not in ("HER", "Dict with an image")])
def test_resume_is_exact_and_preserves_the_global_rng(algorithm_class, script, tmp_path):
    rng_state = torch.cuda.get_rng_state()
    uninterrupted, resumed = (make_small_model(algorithm_class, device="cuda", **SCRIPTS[script]()) for _ in range(2))
    resumed.learn(23).save(tmp_path / "model")
    resumed.save_replay_buffer(tmp_path / "buffer")
    resumed = algorithm_class.load(tmp_path / "model", resumed.env, "cuda", force_reset=False)
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert_same_weights(resumed.learn(17, reset_num_timesteps=False), uninterrupted.learn(40))
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)


@parametrize_algorithms
@pytest.mark.parametrize("script", ["noise", "optimiser", "extractor", "pixels", "HER", "Dict with an image"])
@pytest.mark.parametrize(("source", "destination"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_saved_model_moves_between_devices(algorithm_class, script, source, destination, tmp_path):
    model = make_small_model(algorithm_class, device=source, **SCRIPTS[script]()).learn(30)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.policy.save(tmp_path / "policy")
    loaded = algorithm_class.load(tmp_path / "model", model.env, destination)
    loaded.load_replay_buffer(tmp_path / "buffer")
    for predictor in (loaded, type(model.policy).load(tmp_path / "policy", destination)):
        assert predictor.device.type == destination
        np.testing.assert_allclose(predictor.predict(model._last_obs)[0], model.predict(model._last_obs)[0], atol=1e-5)
    loaded.learn(10, reset_num_timesteps=False)
    assert {int(state["step"]) for state in loaded.critic.optimizer.state.values()} == {30}


@parametrize_algorithms
def test_files_load_without_a_gpu(algorithm_class, tmp_path):
    model = make_small_model(algorithm_class, "Pendulum-v1", device="cuda").learn(30)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.policy.save(tmp_path / "policy")
    script = f"""
import gymnasium, sb3_dpg
model = sb3_dpg.{algorithm_class.__name__}.load("model", gymnasium.make("Pendulum-v1"))
model.load_replay_buffer("buffer")
print(type(model.policy).load("policy").predict([1, 0, 0.5])[0][0])
model.learn(5, reset_num_timesteps=False)
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert float(output.split()[-1]) == pytest.approx(model.predict([1, 0, 0.5])[0][0], abs=1e-5)


@parametrize_algorithms
def test_export_matches_predict(algorithm_class):
    model, observations = (
        make_small_model(algorithm_class, device="cuda").learn(30),
        torch.tensor([[0.3, -1.0], [1.0, 0.2]], device="cuda"),
    )
    exported = torch.export.export(model.policy.exportable(), (observations,)).module()
    np.testing.assert_allclose(
        exported(observations).numpy(force=True), model.predict(observations.cpu().numpy())[0], atol=1e-5
    )


@pytest.mark.parametrize("bfloat16", [False, True])
def test_learns_point_mass(bfloat16):
    kwargs = {"batch_size": 64, "learning_starts": 300, "policy_kwargs": {"net_arch": [32, 32]}}
    assert (
        compute_mean_return(
            make_small_model(LayerNormTD3, device="cuda", bfloat16=bfloat16, **kwargs).learn(3000), PointMassEnv()
        )
        > 10
    )


def test_online_model_stays_on_the_cpu(tmp_path):
    model, observation = COPDAC("MlpPolicy", PointMassEnv(), seed=0).learn(100), np.ones(2)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    model.set_parameters(tmp_path / "model")
    for predictor in (COPDAC.load(tmp_path / "model"), type(model.policy).load(tmp_path / "policy")):
        assert predictor.device.type == "cpu"
        np.testing.assert_array_equal(predictor.predict(observation)[0], model.predict(observation)[0])


def test_auto_device_follows_the_model_size():
    assert make_small_model(LayerNormTD3, device="auto").device.type == "cpu"
    assert LayerNormTD3("MlpPolicy", "Pendulum-v1").device.type == "cuda"
    assert make_small_model(LayerNormTD3, device="auto", **SCRIPTS["pixels"]()).device.type == "cuda"
