"""Moving the trainer's weights into the engines, and proving that they arrived."""
