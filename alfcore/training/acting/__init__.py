"""Running a policy: to collect, to evaluate, to record or to play."""
