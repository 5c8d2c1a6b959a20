name: he_uniform
