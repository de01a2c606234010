"""Save and restore the state of arbitrary objects by reflection, without pickle."""
