"""The loop over epochs, the state that a fit resumes from, and the fits of a table in memory."""
