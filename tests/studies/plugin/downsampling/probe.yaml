name: study_probe:Probe
options:
  gain: 1.0
  diary: null
  fates: {}
