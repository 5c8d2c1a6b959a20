"""From the scores of a study to its verdicts, and to all that they depend on."""
