"""What can be shown of the GPU path without a GPU."""

import pytest
import torch

import alfcore
from alfcore.testing.subject import Subject
from alfcore.tracing import cuda_graphs
from tests.matrix import ALGORITHMS, richest
from tests.pretend_gpu import pretend_gpu
from tests.toys import small_ppo

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter"),
]
# Each of these shares nearly all of its code with one that is checked in every run.
SLOW = {"a2c", "airl", "correctedmontecarloq", "ddpg", "diayn", "mcts", "reps", "supervisedq"}


def assert_equal_weights(remote, local):
    for name, expected in local.state_dict().items():
        actual = remote.state_dict()[name]
        assert actual.is_meta, name
        torch.testing.assert_close(actual.cpu(), expected, atol=2e-4, rtol=1e-3)


def test_the_pretend_gpu_refuses_what_a_real_one_does():
    with pretend_gpu() as device:
        there = torch.arange(3.0, device=device)
        assert (there[torch.tensor([2])] + torch.tensor(1.0)).tolist() == [3.0]
        with pytest.raises(RuntimeError, match="two devices"):
            there + torch.ones(3)
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(3)[there.long()]
        with pytest.raises(TypeError, match="no numpy array"):
            there.numpy()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name in SLOW)) for name in ALGORITHMS]
)
def test_an_algorithm_leaves_no_tensor_on_the_cpu(name, tmp_path):
    cell = richest(name)
    local, remote = Subject(cell.make, *cell.specs), Subject(cell.make, *cell.specs)
    local.train()
    with pretend_gpu() as device:
        remote.train(device=device, run_dir=tmp_path)
        assert_equal_weights(remote.algorithm, local.algorithm)
        alfcore.evaluate(remote.algorithm, remote.env, episodes=1)


@pytest.mark.filterwarnings("ignore::alfcore.training.ResumeWarning")
@pytest.mark.parametrize("name", ["alfcore/CartPole", "alfcore/Pendulum", "Pendulum-v1"])
def test_a_run_on_the_device_is_resumed_there(name, tmp_path):
    def trained(steps, **options):
        env = alfcore.make_env(name, 2, seed=0)
        agent = small_ppo(env)
        alfcore.train(agent, env, steps, schedule_steps=96, progress=False, **options)
        return agent, env

    with pretend_gpu() as device:
        whole, env = trained(96, device=device)
        assert env.current_time_step().reward.is_meta == name.startswith("alfcore/")
        trained(32, device=device, run_dir=tmp_path)
        resumed, _ = trained(96, device=device, run_dir=tmp_path, resume="auto")
        assert_equal_weights(resumed, whole.cpu())


def test_a_recording_gives_what_its_kernel_gives(monkeypatch):
    def record(run):
        outputs = run()
        return lambda: [old.copy_(new) for old, new in zip(outputs, run(), strict=True)], outputs

    def kernel(inputs):
        total, step, count = inputs
        return [total.add_(step) * count + torch.rand(())]

    monkeypatch.setattr(cuda_graphs, "record", record)
    monkeypatch.setattr(cuda_graphs, "is_recording", lambda: False)
    seen = []
    for function in (kernel, cuda_graphs.Recorded(kernel, written=[0])):
        torch.manual_seed(0)
        total, steps = torch.zeros(2), torch.arange(6.0).reshape(3, 2)
        results = [function([total, step, torch.tensor(i)]) for i, step in enumerate(steps)]
        seen.append((results, total, steps))
    torch.testing.assert_close(*seen)
    assert total.tolist() == [6, 9]
