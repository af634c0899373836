"""A server as a model. It gives no logits, so it is a second source of `Output`s beside the engine, not a runner."""
