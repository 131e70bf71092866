"""The loop's rules are tested on a virtual clock."""

import pytest
from simulation import KINDS, Simulation


@pytest.fixture
def simulate():
    made = []
    yield lambda kinds=KINDS, **arguments: made.append(Simulation(kinds, **arguments)) or made[-1]
    for simulation in made:
        simulation.close()
