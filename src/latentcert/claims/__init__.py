"""What a stage finds, and the verdicts that follow from it."""
