"""The closure certificate: are actions reusable maps on a representation?"""
