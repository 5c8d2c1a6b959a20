"""One pipeline for every task: fingerprint, lock, fit, score, write."""
