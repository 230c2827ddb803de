"""Advantages, losses and KL estimators: functions of tensors, each chosen by name. They know nothing of Megatron."""
