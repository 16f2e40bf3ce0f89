"""Simulators that step a whole batch of tensors, as Isaac Lab and ManiSkill do."""
