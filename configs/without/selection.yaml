# Train on every sample
selection: null
