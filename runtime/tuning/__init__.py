"""Does compiling pay? One record of real steps for each model, and every decision that follows from it."""
