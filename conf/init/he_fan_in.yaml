name: he_fan_in
