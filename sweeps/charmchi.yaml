# Table 4.2 of the thesis. Its training and prediction times are in the report's cost table.
question: Are Charmchi's shallow and uniform-filter U-Nets as good as the original?
axes:
  model: [charmchi_original, charmchi_shallow, charmchi_uniform]
baseline:
  model: charmchi_original
budgets: [0.25, 1]
seeds: [0, 1, 2]
fixed:
  experiment: charmchi2018
