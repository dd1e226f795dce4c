"""The acceptance test of `coach accept`: an attribute study of any model of images."""
