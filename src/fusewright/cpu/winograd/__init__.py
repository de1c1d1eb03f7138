"""3 x 3 convolutions with fewer multiplies, by Winograd's minimal filtering."""
