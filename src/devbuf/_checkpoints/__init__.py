"""The parts of loading and saving that do not depend on the format of the weights."""
