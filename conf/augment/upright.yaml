# The default with wider changes of size and shape, for anatomy that always lies the same way up.
rotation_degrees: 25
zoom: 1.35
slice_zoom: 1.3
stretch: 1.15
elastic: 0.06
gamma: 1.6
contrast: 1.4
brightness: 0.3
noise: 0.15
soft_labels: true
