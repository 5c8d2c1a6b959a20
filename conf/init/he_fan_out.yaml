name: he_fan_out
