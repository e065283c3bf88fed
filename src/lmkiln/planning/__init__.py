"""Turns a budget, the data's size and the machine's speed into a plan, with a reason for each choice."""
