# The thesis names no optimiser or rate. This is Adam as Keras runs it: no warm-up, no decay.
name: adam
lr: 1e-4
