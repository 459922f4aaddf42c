"""What a certificate fills in, and judging one in memory."""
