"""From the trainer's ranks to the engines. It is the only part that knows both."""
