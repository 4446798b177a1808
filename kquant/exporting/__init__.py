"""From a simulation to a checked file and its report."""
