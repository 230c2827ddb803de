"""Tools that the model may call, and the environment that runs them."""
