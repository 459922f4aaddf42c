"""The substitution certificate: do two sensors, fitted apart, imply the same responses?"""
