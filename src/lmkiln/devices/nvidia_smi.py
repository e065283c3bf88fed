"""Asks NVIDIA's driver about its cards. It needs no torch, and works where torch can't start CUDA."""

import subprocess


def query_cards(field: str, timeout: float) -> list[tuple[str, str]]:
    """Returns each card's name with its value of one of nvidia-smi's fields. With no working driver there are none."""
    command = ["nvidia-smi", f"--query-gpu=name,{field}", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, timeout=timeout, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    cards = []
    for line in answer.decode(errors="replace").splitlines():
        name, _, value = line.strip().partition(", ")
        if name:
            cards.append((name, value))
    return cards
