"""The one cached `map`, on this machine or on Ray."""
