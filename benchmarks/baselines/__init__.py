"""The methods that LSAC is compared with."""
