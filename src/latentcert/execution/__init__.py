"""The execution certificate: do fused beliefs predict familiar actions in a new order?"""
