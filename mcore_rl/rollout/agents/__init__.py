"""Training an agent as it is: an endpoint that speaks its API, and keeps the tokens behind what it says."""
