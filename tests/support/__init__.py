"""What the tests share: launchers, servers, networks and references."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
