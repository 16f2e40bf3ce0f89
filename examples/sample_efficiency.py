"""Return against real steps, for MPC, MBPO and SAC: python -m examples.sample_efficiency"""

import tempfile
from pathlib import Path

import alfcore
from alfcore.algorithms import MBPO, MPC, SAC


def main(steps: int = 6000, out: str = "sample_efficiency.png") -> None:
    with tempfile.TemporaryDirectory() as folder:
        for kind in (MPC, MBPO, SAC):
            env = alfcore.make_env("Pendulum-v1", seed=0)
            agent = kind(env.observation_spec(), env.action_spec())
            alfcore.train(agent, env, steps, run_dir=Path(folder, kind.__name__), log_every=200)
        alfcore.training.plot(sorted(Path(folder).iterdir()), out, smooth=3)
    print(f"The curves are drawn in {out}.")


if __name__ == "__main__":
    main()
