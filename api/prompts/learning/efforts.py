"""Learns the variables by which a template is told whether the model should think, and how hard."""

from dataclasses import dataclass
from typing import Any, Self

from api.prompts.learning.probes import ASKED, Probes

NO_EFFORT = "none"
LEVELS = (NO_EFFORT, "minimal", "low", "medium", "high", "xhigh", "max")
USUAL_LEVELS = "low", "medium", "high"  # for a template that copies any word into the prompt
LEVEL_VARIABLES = "reasoning_effort", "reasoning_strength"
SWITCHES = "enable_thinking", "thinking"
STRANGE_LEVEL = "ProbeLevel"


@dataclass(frozen=True)
class Efforts:
    switch: str | None  # a variable that is true or false
    variable: str | None  # one that names a level
    levels: tuple[str, ...]  # that it takes
    flags: tuple[str, ...]  # variables such as `low_effort`

    @classmethod
    def learn(cls, probes: Probes) -> Self:
        def is_switch(name: str) -> bool:
            if name not in probes.source:
                return False
            return _prompt(probes, name, value=True) != _prompt(probes, name, value=False)

        switch = next(filter(is_switch, SWITCHES), None)
        flags = tuple(filter(is_switch, (f"{level}_effort" for level in LEVELS)))
        variable = next((name for name in LEVEL_VARIABLES if name in probes.source), None)
        return cls(switch, variable, _levels(probes, variable) if variable else (), flags)

    @property
    def can_turn_off(self) -> bool:
        return self.switch is not None or NO_EFFORT in self.levels

    def variables(self, effort: str) -> dict[str, Any]:
        """Say an effort in the template's words."""
        variables: dict[str, Any] = {}
        if self.switch:
            variables[self.switch] = effort != NO_EFFORT
        if f"{effort}_effort" in self.flags:
            variables[f"{effort}_effort"] = True
        is_switched_off = effort == NO_EFFORT and self.switch is not None
        if self.variable and not is_switched_off:
            variables[self.variable] = self._nearest_level(effort)
        return variables

    def _nearest_level(self, effort: str) -> str:
        thinking_levels = [level for level in self.levels if level != NO_EFFORT]
        if effort in self.levels or effort not in LEVELS or not thinking_levels:
            return effort
        highest_first = reversed(thinking_levels)  # which settles a tie
        return min(highest_first, key=lambda level: abs(LEVELS.index(level) - LEVELS.index(effort)))


def _prompt(probes: Probes, variable: str, *, value: object) -> str:
    variables: dict[str, Any] = {variable: value}
    return probes.render([ASKED], **variables)


def _levels(probes: Probes, variable: str) -> tuple[str, ...]:
    if STRANGE_LEVEL in _prompt(probes, variable, value=STRANGE_LEVEL):
        return USUAL_LEVELS
    return tuple(level for level in LEVELS if probes.names(level) and _prompt(probes, variable, value=level))
