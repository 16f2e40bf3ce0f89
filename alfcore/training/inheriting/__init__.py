"""Starting a run from the policy of an earlier one."""
