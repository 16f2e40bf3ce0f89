"""What the suites of other packages need: DeepMind Control, Atari, robotics and EnvPool."""
