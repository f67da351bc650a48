"""The part of the mock that runs in each Python process on the card."""
